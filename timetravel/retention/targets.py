"""Finding what an erasure or a hold is about, and what erasing it would take."""

from dataclasses import dataclass

from django.db.models import Exists, OuterRef, Q, QuerySet

from timetravel import conf
from timetravel.access.permissions import Permission, may, visible
from timetravel.archive import traces
from timetravel.archive.erasing import family_of, require_erasable
from timetravel.audit.actors import Actor
from timetravel.errors import Conflict
from timetravel.formats.wording import counted
from timetravel.models import AuditPayload, Checkpoint, Note, Source, Thread

from .keys import BusinessKey
from .trimming import why_untouchable


@dataclass(frozen=True, slots=True)
class Target:
    """Threads, with their copies in other sources, and the log lines of their key."""

    threads: list[Thread]
    key: BusinessKey | None
    lines: set[int]


def target_of(
    actor: Actor, wanted: QuerySet[Thread] | BusinessKey, source: Source | None = None
) -> Target:
    """Of what the actor may erase. With `source`, a copy in another source still counts."""
    key, found = (wanted, wanted.threads()) if isinstance(wanted, BusinessKey) else (None, wanted)
    found = visible(actor, found, "source", Permission.ADMINISTER)
    found = found.filter(source=source) if source else found
    shared = Checkpoint.objects.filter(thread__in=found, thread__digest=OuterRef("digest"))
    its_own = Checkpoint.objects.filter(thread=OuterRef(OuterRef("pk")))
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
        lines -= traces.held_lines(Q()) if lines else set()
    return Target(list(allowed.select_related("source").order_by("pk")), key, lines)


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
    """As in "3 checkpoints, 1 note and the values in 2 audit entries"."""
    parts = [counted(count, noun) for noun, count in counts.items() if count]
    if entries:
        parts.append(f"the values in {entries:,} audit {'entry' if entries == 1 else 'entries'}")
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "nothing"


class Preview:
    """`other_lines` have the key, and belong to none of the threads."""

    def __init__(self, target: Target, *, in_store: bool = False) -> None:
        self.extents = [_extent_of(thread, in_store) for thread in target.threads]
        self.erasable = [extent.thread for extent in self.extents if not extent.obstacle]
        self.other_lines = len(target.lines.difference(*(e.lines for e in self.extents)))


def _extent_of(thread: Thread, in_store: bool) -> Extent:
    family = family_of(thread)
    entries = AuditPayload.objects.filter(entry__thread_key__in=[member.pk for member in family])
    return Extent(
        thread,
        experiments=len(family) - 1,
        notes=Note.objects.filter(thread__in=family).count(),
        lines={key for member in family for key in traces.lines_to_erase(member)},
        audit_entries=entries.count(),
        obstacle=obstacle_to(family, in_store=in_store),
    )


def obstacle_to(family: list[Thread], *, in_store: bool) -> str:
    try:
        require_erasable(family)
    except Conflict as error:
        return str(error)
    source = family[0].source
    if source.kind == Source.Kind.CHECKPOINTER and (source.read_only or conf.read_only()):
        return f"The archive is the store of {source}, and it is read-only."
    return why_untouchable(source) if in_store and has_store_copy(family[0]) else ""


def has_store_copy(thread: Thread) -> bool:
    return thread.source.kind in Source.ATTACHED and not thread.deleted_at
