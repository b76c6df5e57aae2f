"""Making log lines findable. A line need not name its source, so every source's rules apply."""

from collections.abc import Sequence
from typing import Any

from django.db import transaction

from timetravel.access.masking import masks_for
from timetravel.archive import fulltext
from timetravel.archive.stamps import stamp_of
from timetravel.formats.masks import Masks
from timetravel.formats.values import MASK
from timetravel.models import LogLine, Passage
from timetravel.models.masking import MaskStamp

_PAGE = 500


def scalars(fields: dict[str, Any]) -> list[tuple[str, str]]:
    """A flag is no business key, and a masked value is nothing to search for."""
    return [(n, str(v)) for n, v in fields.items() if type(v) in (str, int, float) and v != MASK]


def _searchable(line: LogLine, masks: Masks) -> str:
    message = masks.text(line.message)
    values = [value for _, value in scalars(masks.value(line.fields)) if value not in message]
    return "\n".join(filter(None, [line.logger, message, masks.text(line.traceback), *values]))


def index_lines(lines: Sequence[LogLine]) -> None:
    masks, stamp = masks_for(None), stamp_of(None)
    fulltext.add_lines((line, _searchable(line, masks)) for line in lines)
    if lines and not MaskStamp.objects.filter(thread=None, rules=stamp).exists():
        MaskStamp.objects.create(rules=stamp)


def index_lines_again() -> None:
    """The old stamps go last, so that work that was cut short is done again."""
    last = 0
    while True:
        with transaction.atomic():
            lines = LogLine.objects.select_for_update().filter(pk__gt=last).order_by("pk")
            if not (page := list(lines[:_PAGE])):
                break
            fulltext.remove(Passage.objects.filter(line__in=page))
            index_lines(page)
        last = page[-1].pk
    MaskStamp.objects.filter(thread=None).exclude(rules=stamp_of(None)).delete()
