"""Addresses within the thread page. Each selection has one, so it can be shared."""

from urllib.parse import urlencode

from timetravel.formats.rows import Key


def step_url(key: Key, tab: str = "", base: Key | None = None, **params: object) -> str:
    query = {"checkpoint": key.checkpoint_id, "ns": key.ns, "tab": tab, **params}
    query |= {"base": base.checkpoint_id, "base_ns": base.ns} if base else {}
    given = {name: value for name, value in query.items() if value not in ("", None)}
    return "?" + urlencode(given, errors="replace")
