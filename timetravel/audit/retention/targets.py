"""Finding the threads and log lines that an erasure is about, and previewing it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from django.core import signing
from django.db.models import Exists, Max, OuterRef, Q, QuerySet, TextField
from django.db.models.functions import Cast

from timetravel import conf, models
from timetravel.accounts.permissions import Permission, may, visible
from timetravel.archive import erasure
from timetravel.archive.erasure import family_of, require_erasable
from timetravel.audit.events import Actor
from timetravel.audit.log import with_experiments
from timetravel.errors import Conflict, Invalid
from timetravel.formats.english import counted
from timetravel.models import LogLine, Source, Tag, Thread
from timetravel.threads.logs.fields import key_names

from .trimming import why_thread_untouchable

NOT_PREVIEWED = "It was not among those that the preview would erase. Preview again to erase it."
_SALT = "timetravel.erasure"


@dataclass(frozen=True, slots=True)
class BusinessKey:
    """A name and a value that tie threads and log lines to a customer or an order."""

    name: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "BusinessKey":
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise Invalid("Give a business key as NAME=VALUE, such as user_id=u-77.", field="key")
        return cls(name, value)

    @property
    def digest(self) -> int:
        return Tag.key_digest(self.name, self.value)

    def threads(self) -> QuerySet[Thread]:
        """The threads that have or had the key. Experiments are left out: they go with these."""
        tagged = Q(pk__in=Tag.objects.filter(digest=self.digest).values("thread"))
        tagged |= Q(pk__in=models.FormerKey.objects.filter(digest=self.digest).values("thread"))
        origins = Thread.objects.filter(tagged)
        return origins.exclude(experiment__origin__in=origins)

    def lines(self) -> QuerySet[LogLine]:
        """The log lines that have the key as a field, at any time and any depth."""
        # The search index lacks what is masked, and a line's keys lack what is in lists. So the
        # stored JSON is read, which escapes all but these characters.
        part = max(re.findall("[A-Za-z0-9]+", self.value), key=len, default="")
        lines = LogLine.objects.alias(json=Cast("fields", TextField()))
        candidates = lines.filter(json__icontains=part[:200]).values_list("pk", "fields")
        found = [key for key, fields in candidates.iterator() if self._is_in(fields)]
        keyed = models.LogKey.objects.filter(digest=self.digest).values("line")
        return LogLine.objects.filter(Q(pk__in=keyed) | Q(pk__in=found))

    def _is_in(self, value: object, path: str = "") -> bool:
        if isinstance(value, dict):
            within = f"{path}." if path else ""
            return any(self._is_in(item, within + name) for name, item in value.items())
        if isinstance(value, list):
            return any(self._is_in(item, path) for item in value)
        names = (path, path.rpartition(".")[2], *key_names(path))
        return any(Tag.key_digest(name, value) == self.digest for name in names)


@dataclass(frozen=True, slots=True)
class Target:
    """What to erase: threads, their copies in other sources, and the log lines of their key."""

    threads: list[Thread]
    key: BusinessKey | None
    lines: set[int]
    # The IDs that were asked for and are erased already, which the reason must not repeat either.
    erased_ids: tuple[str, ...] = ()
    # What a preview showed: the keys of the threads that could go, and the newest log line then.
    previewed: frozenset[int] | None = None
    last_line: int | None = None

    def as_previewed(self, token: str) -> "Target":
        """Narrow it to what the preview with this `Preview.token` listed, if there is a token."""
        if not token:
            return self
        try:
            threads, last_line = signing.Signer(salt=_SALT).unsign_object(token)
        except signing.BadSignature:
            raise Invalid("That is no preview of this installation. Preview again.") from None
        lines = {key for key in self.lines if key <= last_line}
        return replace(self, lines=lines, previewed=frozenset(threads), last_line=last_line)

    def newest_line(self) -> int:
        if self.last_line is not None:
            return self.last_line
        return LogLine.objects.aggregate(last=Max("pk"))["last"] or 0

    def obstacle_to(self, family: list[Thread], *, in_store: bool) -> str:
        """Why the first of these threads, whose experiments the others are, cannot be erased."""
        unseen = self.previewed is not None and family[0].pk not in self.previewed
        return _obstacle_to(family, in_store=in_store) or (NOT_PREVIEWED if unseen else "")


def target_of(
    actor: Actor, wanted: QuerySet[Thread] | BusinessKey, source: Source | None = None
) -> Target:
    """The target for some threads or a key, within what the actor may erase.

    With `source`, a copy in another source still counts.
    """
    key, found = (wanted, wanted.threads()) if isinstance(wanted, BusinessKey) else (None, wanted)
    found = visible(actor, found, "source", Permission.ADMINISTER)
    found = found.filter(source=source) if source else found
    shared = models.Checkpoint.objects.filter(thread__in=found, thread__digest=OuterRef("digest"))
    its_own = models.Checkpoint.objects.filter(thread=OuterRef(OuterRef("pk")))
    shared = shared.filter(checkpoint_id__in=its_own.values("checkpoint_id"))
    copies = Thread.objects.filter(Exists(shared), digest__in=found.values("digest"))
    everything = Thread.objects.filter(Q(pk__in=found) | Q(pk__in=copies))
    allowed = visible(actor, everything, "source", Permission.ADMINISTER)
    lines: set[int] = set()
    if key:
        of_key = key.lines()
        if source or not may(actor, Permission.ADMINISTER):
            sources = Source.objects.filter(Q(pk=source.pk) if source else Q())
            sources = visible(actor, sources, "pk", Permission.ADMINISTER)
            of_key = of_key.filter(source_name__in=[each.name for each in sources])
        lines = set(of_key.values_list("pk", flat=True))
        lines -= erasure.held_lines(Q()) if lines else set()
    # Copies go first, since after an interruption they are found only through their originals.
    originals = set(found.values_list("pk", flat=True))
    threads = sorted(allowed.select_related("source"), key=lambda t: (t.pk in originals, t.pk))
    return Target(threads, key, lines)


@dataclass(frozen=True, slots=True)
class Extent:
    """What erasing one thread takes. `obstacle` says why it cannot be erased now."""

    thread: Thread
    experiments: int
    notes: int
    lines: set[int]
    audit_entries: int
    obstacle: str

    @property
    def contents(self) -> str:
        counts = {"checkpoint": self.thread.checkpoint_count, "log line": len(self.lines)}
        counts |= {"experiment": self.experiments, "note": self.notes}
        return amounts(counts, self.audit_entries)


def amounts(counts: dict[str, int], entries: int) -> str:
    """Counts in words, as in "3 checkpoints, 1 note and the values in 2 audit entries"."""
    parts = [counted(count, noun) for noun, count in counts.items() if count]
    if entries:
        parts.append(f"the values in {counted(entries, 'audit entry', 'audit entries')}")
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "nothing"


class Preview:
    """What erasing a target would take. `other_lines` have the key, and belong to no thread.

    Given to `Target.as_previewed`, `token` keeps an erasure to what is listed here.
    """

    def __init__(self, target: Target, *, in_store: bool = False) -> None:
        last_line = target.newest_line()
        going: set[int] = set()
        spared: set[int] = set()
        self.extents = []
        for family in map(family_of, target.threads):
            if obstacle := target.obstacle_to(family, in_store=in_store):
                spared |= erasure.lines_about(family[0])
            else:
                going.update(member.pk for member in family)
            self.extents.append(_extent_of(family, obstacle, going, last_line))
        self.erasable = [extent.thread for extent in self.extents if not extent.obstacle]
        self.other_lines = len(target.lines.difference(spared, *(e.lines for e in self.extents)))
        self.token = token_of([thread.pk for thread in self.erasable], last_line)


def token_of(threads: list[int], last_line: int) -> str:
    return signing.Signer(salt=_SALT).sign_object([threads, last_line], compress=True)


def _extent_of(
    family: list[Thread], obstacle: str, going: Collection[int], last_line: int
) -> Extent:
    """What erasing a family takes. `going` are the threads that are gone once it is."""
    keys = with_experiments(member.pk for member in family)
    entries = models.AuditPayload.objects.filter(entry__thread_key__in=keys).count()
    notes = models.Note.objects.filter(thread__in=family).count()
    lines = {key for member in family for key in erasure.lines_to_erase(member, going, last_line)}
    return Extent(family[0], len(family) - 1, notes, lines, entries, obstacle)


def _obstacle_to(family: list[Thread], *, in_store: bool) -> str:
    try:
        require_erasable(family)
    except Conflict as error:
        return str(error)
    source = family[0].source
    if source.capabilities.is_store and (source.read_only or conf.read_only()):
        return f"The archive is the store of {source}, and it is read-only."
    return why_thread_untouchable(family[0]) if in_store and has_store_copy(family[0]) else ""


def has_store_copy(thread: Thread) -> bool:
    return thread.source.capabilities.synced and not thread.deleted_at
