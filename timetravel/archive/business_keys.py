"""A thread's business keys: which the archive may keep in clear, and the values of all.

`Thread.keys` is for showing, and is not encrypted. So it has a mask in place of a value that is
masked or that the store encrypts, and lacks such a value from the state. Whatever acts on a key
reads it from the checkpoints.
"""

from collections.abc import Iterator
from typing import Any

from timetravel.formats.masks import has_mask
from timetravel.formats.outline import Outline
from timetravel.formats.rows import Key
from timetravel.formats.texts import at_path
from timetravel.formats.values import plain
from timetravel.models import Thread

from .graph_match import METADATA_NAMES
from .history import ArchivedHistory


def is_withheld(thread: Thread, outline: Outline, name: str) -> bool:
    """Whether a value in a checkpoint's metadata must stay encrypted. A graph's name need not."""
    return (
        outline.encrypts_metadata
        and name not in METADATA_NAMES
        and not thread.source.index_encrypted
    )


def real_keys(history: ArchivedHistory) -> dict[str, Any]:
    """The keys as the application wrote them. One that no checkpoint gives keeps its mask."""
    thread = history.thread
    keys, paths = dict(thread.keys), thread.source.key_paths
    if thread.head is None:
        return keys
    hidden = {name for name, value in keys.items() if has_mask(value)} - set(paths)
    for outline in _root_outlines(history, thread.head) if hidden else ():
        keys |= {name: plain(outline.metadata[name]) for name in hidden & outline.metadata.keys()}
        if not (hidden := hidden - outline.metadata.keys()):
            break
    values = history.state(thread.head).values if paths else {}
    for path in paths:
        name, *inner = path.split(".")
        if isinstance(value := plain(at_path(values.get(name), inner)), str | int | float):
            keys[path] = value
    return keys


def keys_for_conditions(history: ArchivedHistory) -> dict[str, Any]:
    """What a queue's `keys` reads. A mask would compare as unequal, so it counts as missing."""
    return {name: value for name, value in real_keys(history).items() if not has_mask(value)}


def _root_outlines(history: ArchivedHistory, head: Key) -> Iterator[Outline]:
    """The head and its ancestors, and then those on other branches or beyond a gap."""
    yield from history.ancestry(head)
    stored = history.thread.checkpoint_set.filter(ns="").order_by("-checkpoint_id")
    for checkpoint_id in stored.values_list("checkpoint_id", flat=True):
        if outline := history.outline(Key("", checkpoint_id)):
            yield outline
