"""A thread's business keys as its application wrote them. `Thread.keys` is masked for people."""

from itertools import islice
from typing import Any

from timetravel.access.masking import has_mask, is_secret_name
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.texts import at_path
from timetravel.formats.values import plain
from timetravel.models import Thread

_LOOK_BACK = 500


def real_keys(thread: Thread) -> dict[str, Any]:
    """A secret that LangGraph copied from the config, such as `api_key`, is no business key."""
    keys = {name: value for name, value in thread.keys.items() if not is_secret_name(name)}
    if thread.head is None:
        return keys
    history = ArchivedHistory(thread)
    paths = [path for path in thread.source.key_paths if not is_secret_name(path)]
    hidden = {name for name, value in keys.items() if has_mask(value)} - set(paths)
    for outline in islice(history.ancestry(thread.head), _LOOK_BACK):
        if not hidden:
            break
        keys |= {name: plain(outline.metadata[name]) for name in hidden & outline.metadata.keys()}
        hidden -= outline.metadata.keys()
    values = history.state(thread.head).values if paths else {}
    for path in paths:
        name, *inner = path.split(".")
        if isinstance(value := plain(at_path(values.get(name), inner)), str | int | float):
            keys[path] = value
    return keys
