"""Everything that has a business key."""

import re
from dataclasses import dataclass

from django.db.models import Q, QuerySet, TextField
from django.db.models.functions import Cast

from timetravel.errors import Invalid
from timetravel.logs.names import key_names
from timetravel.models import LogKey, LogLine, Tag, Thread
from timetravel.models.retention import FormerKey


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
        origins = Thread.objects.filter(tagged)
        return origins.exclude(experiment__origin__in=origins)

    def lines(self) -> QuerySet[LogLine]:
        """Those that have it as a field, at any time. Only lines of no thread have their keys."""
        # The search index lacks what is masked, so the stored JSON is read. It escapes all else.
        part = max(re.findall("[A-Za-z0-9]+", self.value), key=len, default="")
        named = LogLine.objects.exclude(thread_id="").alias(json=Cast("fields", TextField()))
        named = named.filter(json__icontains=part[:200])
        candidates = named.values_list("pk", "fields").iterator()
        found = [key for key, fields in candidates if self._is_in(fields)]
        keyed = LogKey.objects.filter(digest=self.digest).values("line")
        return LogLine.objects.filter(Q(pk__in=keyed) | Q(pk__in=found))

    def _is_in(self, fields: dict[str, object]) -> bool:
        return any(
            Tag.key_digest(name, value) == self.digest
            for path, value in fields.items()
            for name in (path, *key_names(path))
        )
