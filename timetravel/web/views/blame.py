"""The Blame tab."""

from typing import Any

from django.http import QueryDict

from timetravel.access.masking import masks_for
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.diffing import diff_fields
from timetravel.formats.masks import Masks
from timetravel.formats.values import Unreadable, one_line
from timetravel.formats.wording import counted
from timetravel.insights.authors import Author
from timetravel.insights.blame import Blame, Version
from timetravel.insights.chat import is_chat
from timetravel.insights.reading import ABSENT
from timetravel.models import Checkpoint

from .links import Links


def panel(
    history: ArchivedHistory, selected: Checkpoint, query: QueryDict, masks: Masks | None = None
) -> dict[str, Any]:
    masks = masks or masks_for(history.thread.source)
    blame, links, key = Blame(history, selected.key), Links(query, "blame"), selected.key
    name, message, start = (query.get(part, "") for part in ("field", "message", "older"))
    if not name:
        state = history.state(key)
        rows = [
            {
                "last": last,
                "glimpse": _glimpse(masks.value(last.value, (last.name,))),
                "url": links.to(key, field=last.name),
                "step_url": last.step and links.to(last.step.key, ""),
            }
            for last in blame.overview(state.values)
        ]
        return {"rows": rows, "unlisted": len(state.values) - len(rows), "problem": state.problem}
    found = blame.of_message(name, message, start) if message else blame.of_field(name, start)
    here = {"field": name, "message": message}
    return {
        "name": name,
        "message_reference": message,
        "found": found,
        "entries": [_entry(version, name, links) for version in found.versions],
        "overview_url": links.to(key),
        "field_url": links.to(key, field=name),
        "newest_url": start and links.to(key, None, **here),
        "older_url": found.older and links.to(key, None, **here, older=found.older),
    }


def _glimpse(value: Any) -> str:
    if is_chat(value):
        return counted(len(value), "message")
    if isinstance(value, Unreadable):
        return f"Unreadable: {value.reason}"
    return one_line(value[:200] if isinstance(value, str | bytes | list) else value, 90) or '""'


def _entry(version: Version, name: str, links: Links) -> dict[str, Any]:
    """A list, a record or prose is shown by what changed in it, and anything else whole."""
    value, before, key = version.value, version.before, version.step.key
    both = value is not ABSENT and before is not ABSENT
    changes = diff_fields({"": before}, {"": value}) if both else []
    partial = [change for change in changes if change.parts or change.words]
    return {
        "version": version,
        "verb": _verb(version.author, value, before),
        "removed": value is ABSENT,
        "changes": partial,
        "step_url": links.to(key, ""),
        "state_url": links.to(key, "state"),
        "trail_url": version.author.trail and links.to(version.author.trail, field=name),
    }


def _verb(author: Author, value: Any, before: Any) -> str:
    if value is ABSENT:
        return "Removed"
    return "Set" if before is ABSENT or author.kind == "unknown" else "Changed"
