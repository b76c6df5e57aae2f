"""Recognising what deepagents keeps in a state for itself: files, and a to-do list.

They are known by their shape, since the fields may have other names, and tools take them too. A
value with any other key is not one, so that nothing is left out where it is shown.
"""

from dataclasses import dataclass
from typing import Any

_FILE_KEYS = frozenset({"content", "encoding", "created_at", "modified_at"})
_STATUSES = ("pending", "in_progress", "completed")


@dataclass(frozen=True, slots=True)
class AgentFile:
    """A file. The `text` of a `binary` one is base64, and `written` is its time, if it has one."""

    text: str
    binary: bool
    written: str


def read_file(value: Any) -> AgentFile | None:
    if not (isinstance(value, dict) and len(value) > 1 and value.keys() <= _FILE_KEYS):
        return None
    content, encoding = value.get("content"), value.get("encoding", "utf-8")
    if isinstance(content, list) and all(isinstance(line, str) for line in content):
        content = "\n".join(content)  # as older versions keep it
    if not isinstance(content, str) or encoding not in ("utf-8", "base64"):
        return None
    if "encoding" not in value and "modified_at" not in value:
        return None
    time = str(value.get("modified_at") or value.get("created_at") or "")
    if time.endswith("+00:00"):
        time = f"{time[:19].replace('T', ' ')} UTC"
    return AgentFile(content, encoding == "base64", time[:40])


def read_todos(value: Any) -> dict[str, str]:
    """Each task of a to-do list with its status, or nothing if it is no such list."""
    todos = {}
    for item in value if isinstance(value, list) else ():
        match item:
            case {"content": str(task), "status": str(status), **rest} if not rest:
                if status not in _STATUSES or task in todos:
                    return {}
                todos[task] = status
            case _:
                return {}
    return todos
