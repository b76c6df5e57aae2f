"""Addresses that lead out of a tab and keep the timeline's own choices."""

from django.http import QueryDict

from timetravel.formats.rows import Key
from timetravel.web.addresses import step_url


class Links:
    def __init__(self, query: QueryDict, tab: str) -> None:
        self._tab = tab
        self._kept = {name: query.get(name, "") for name in ("level", "find")}

    def to(self, key: Key, tab: str | None = None, **params: object) -> str:
        return step_url(key, self._tab if tab is None else tab, None, **self._kept, **params)
