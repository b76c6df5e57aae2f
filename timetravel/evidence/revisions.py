"""Telling the changes that LangGraph itself makes to a stored row from all others."""

from dataclasses import dataclass, replace
from typing import Any

from timetravel.formats import channels
from timetravel.formats.cipher import decrypt
from timetravel.formats.decoding import decode
from timetravel.formats.outline import Contents
from timetravel.formats.rows import CheckpointRow, Row, WriteRow
from timetravel.formats.values import Unreadable, same


@dataclass(frozen=True, slots=True)
class Setting:
    """What the seals say of the moment at which the new version came."""

    # The write's task had stored its result, or the checkpoint had a child.
    finished: bool = False
    task_failed: bool = False
    parent_deleted: bool = False


def is_langgraphs(old: Row, new: Row, setting: Setting) -> bool:
    if isinstance(old, WriteRow) and isinstance(new, WriteRow):
        return _write_may_change(old, new, setting)
    assert isinstance(old, CheckpointRow) and isinstance(new, CheckpointRow)
    return _checkpoint_may_change(old, new, setting)


def _write_may_change(old: WriteRow, new: WriteRow, setting: Setting) -> bool:
    """A task's result is written once. Its question, answers and error change until it has one."""
    if old.channel != new.channel:
        return False
    clear = decrypt(old.value)
    if old.value == new.value or (
        not isinstance(clear, Unreadable) and clear == decrypt(new.value)
    ):
        return old.task_path in ("", new.task_path) or old.idx < 0
    if old.idx >= 0 or old.channel not in channels.CONTROL_WRITES:
        return False
    if old.task_id == channels.NULL_TASK:
        return True  # every `Command(resume=value)` overwrites this, even on a finished thread
    if setting.finished:
        return False
    if old.channel != channels.RESUME or setting.task_failed:
        return True
    before, after = decode(old.value), decode(new.value)
    if isinstance(before, list) and isinstance(after, list):
        return same(before, after[: len(before)])
    return isinstance(before, Unreadable) and before.sealed


def _checkpoint_may_change(old: CheckpointRow, new: CheckpointRow, setting: Setting) -> bool:
    """A head may be saved again with the same state, and `prune` cuts a survivor's parent link."""
    if old.parent_id != new.parent_id and (new.parent_id or not setting.parent_deleted):
        return False
    if replace(old, parent_id=new.parent_id) == new:
        return True
    before, after = Contents(old), Contents(new)
    if before.problem or after.problem or _channels(before) != _channels(after):
        return False
    if not setting.finished:
        return True
    metadata = same(decode(old.metadata), decode(new.metadata))
    return metadata and same(_routing(before), _routing(after))


def _channels(contents: Contents) -> dict[str, Any]:
    """A value that cannot be read counts by its bytes, so that two of them are not alike."""
    return {
        name: clear if not isinstance(clear := decrypt(value), Unreadable) else value
        for name, value in contents.encoded.items()
    } | {name: ascii(value) for name, value in contents.inline.items()}


def _routing(contents: Contents) -> dict[str, Any]:
    return {name: value for name, value in contents.envelope.items() if name != "channel_values"}
