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
        """Those that have it as a field, at any time and any depth."""
        # The search index lacks what is masked, and a line's keys lack what is in lists. So the
        # stored JSON is read, which escapes all but these characters.
        part = max(re.findall("[A-Za-z0-9]+", self.value), key=len, default="")
        lines = LogLine.objects.alias(json=Cast("fields", TextField()))
        candidates = lines.filter(json__icontains=part[:200]).values_list("pk", "fields")
        found = [key for key, fields in candidates.iterator() if self._is_in(fields)]
        keyed = LogKey.objects.filter(digest=self.digest).values("line")
        return LogLine.objects.filter(Q(pk__in=keyed) | Q(pk__in=found))

    def _is_in(self, value: object, path: str = "") -> bool:
        if isinstance(value, dict):
            within = f"{path}." if path else ""
            return any(self._is_in(item, within + name) for name, item in value.items())
        if isinstance(value, list):
            return any(self._is_in(item, path) for item in value)
        names = (path, path.rpartition(".")[2], *key_names(path))
        return any(Tag.key_digest(name, value) == self.digest for name in names)
