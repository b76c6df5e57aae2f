"""Everything that has a business key."""

from dataclasses import dataclass

from django.db.models import Q, QuerySet

from timetravel.access.masking import masked_field
from timetravel.archive import fulltext
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.needs import read_metadata
from timetravel.errors import Invalid
from timetravel.formats.channels import application_metadata
from timetravel.formats.rows import Key
from timetravel.formats.texts import at_path
from timetravel.formats.values import plain
from timetravel.formats.words import words_of
from timetravel.logs.names import key_names
from timetravel.models import Checkpoint, LogKey, LogLine, Source, Tag, Thread
from timetravel.models.retention import FormerKey


def metadata_keys(checkpoints: QuerySet[Checkpoint]) -> set[tuple[int, int]]:
    """Each thread's key, with the digest of each business key in these checkpoints' metadata."""
    return {
        (thread, Tag.key_digest(name, value))
        for thread, recipe in checkpoints.values_list("thread", "stored").iterator()
        for name, value in application_metadata(read_metadata(recipe)).items()
    }


@dataclass(frozen=True, slots=True)
class BusinessKey:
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
        """An experiment has its origin's keys, and goes with it."""
        tagged = Q(pk__in=Tag.objects.filter(digest=self.digest).values("thread"))
        tagged |= Q(pk__in=FormerKey.objects.filter(digest=self.digest).values("thread"))
        if masked_field(self.name, self.value, None) != self.value:
            tagged |= Q(pk__in=self._read_through())
        origins = Thread.objects.filter(tagged)
        return origins.exclude(experiment__origin__in=origins)

    def _read_through(self) -> set[int]:
        """A masked key is not indexed, so every thread has to be read for it."""
        given = metadata_keys(Checkpoint.objects.filter(ns=""))
        found = {thread for thread, digest in given if digest == self.digest}
        for source in Source.objects.all():
            paths = [p for p in source.key_paths if Tag.key_digest(p, self.value) == self.digest]
            for thread in source.threads.exclude(head_id="").iterator() if paths else ():
                values = ArchivedHistory(thread).state(Key("", thread.head_id)).values
                held = (Tag.key_digest(p, plain(at_path(values, p.split(".")))) for p in paths)
                found |= {thread.pk} if self.digest in held else set()
        return found

    def lines(self) -> QuerySet[LogLine]:
        """Those that have it as a field, at any time. Only lines of no thread have their keys."""
        mentions = fulltext.matching(words_of(self.value)).values("line")
        named = LogLine.objects.filter(pk__in=mentions).exclude(thread_id="")
        found = [key for key, fields in named.values_list("pk", "fields") if self._is_in(fields)]
        keyed = LogKey.objects.filter(digest=self.digest).values("line")
        return LogLine.objects.filter(Q(pk__in=keyed) | Q(pk__in=found))

    def _is_in(self, fields: dict[str, object]) -> bool:
        return any(
            Tag.key_digest(name, value) == self.digest
            for path, value in fields.items()
            for name in (path, *key_names(path))
        )
