"""The Conversation tab."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django.http import QueryDict

from timetravel.access.masking import masks_for
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.masks import Masks
from timetravel.insights.conversation import Call, Result, Turn, conversation_at
from timetravel.models import Checkpoint
from timetravel.web.markup import Markup

from .blocks import show_blocks
from .links import Links

WINDOW = 30
MAX_CALLS = 25
_SPEAKERS = {
    "human": "Human",
    "ai": "AI",
    "system": "System instructions",
    "developer": "Developer instructions",
    "remove": "A request to remove a message",
    "other": "Not a message",
}
_OUTCOMES = {
    "answered": ("done", "answered"),
    "failed": ("failed", "error"),
    "invalid": ("failed", "invalid call"),
    "unanswered": ("paused", "no result at this step"),
}
Address = Callable[..., str]


def panel(
    history: ArchivedHistory, selected: Checkpoint, query: QueryDict, masks: Masks | None = None
) -> dict[str, Any]:
    masks = masks or masks_for(history.thread.source)
    found = conversation_at(history, selected, query.get("field", ""), masks)
    links, before = Links(query, "conversation"), query.get("before", "")
    position = int(before[:9]) if before.isdecimal() and int(before[:9]) else None
    turns, earlier, later = found.window(position, WINDOW)

    def blame(reference: str = "", **more: object) -> str:
        return links.to(found.key, "blame", field=found.name, message=reference, **more)

    def window_to(end: int) -> str:
        index = found.turns[end].index if end < len(found.turns) else ""
        return links.to(selected.key, field=found.name, before=index)

    return {
        "chat": found,
        "borrowed": found.key != selected.key,
        "lists": [(name, links.to(selected.key, field=name)) for name in found.fields],
        "bubbles": [_bubble(turn, blame, masks) for turn in turns],
        "earlier": earlier and {"count": earlier, "url": window_to(earlier)},
        "later": later and {"count": later, "url": window_to(earlier + len(turns) + WINDOW)},
        "first_url": earlier > WINDOW and window_to(WINDOW),
        "list_blame_url": blame(),
        "state_url": links.to(selected.key, "state"),
    }


def _bubble(turn: Turn, blame: Address, masks: Masks) -> dict[str, Any]:
    more_url = blame(turn.reference, all=1)
    return {
        "turn": turn,
        "side": turn.role if turn.role in ("human", "ai") else "aside",
        "speaker": _SPEAKERS.get(turn.role, turn.role.capitalize()),
        "blame_url": blame(turn.reference),
        "body": show_blocks(turn.blocks, more_url, formatted=turn.role == "ai"),
        "calls": [_call(call, blame, more_url, masks) for call in turn.calls[:MAX_CALLS]],
        "strays": [_result(result, blame, masks) for result in turn.strays[:MAX_CALLS]],
        "left_out": len(turn.calls[MAX_CALLS:]) + len(turn.strays[MAX_CALLS:]),
        "more_url": more_url,
    }


def _call(call: Call, blame: Address, more_url: str, masks: Masks) -> dict[str, Any]:
    look, outcome = _OUTCOMES[call.status]
    arguments = call.request.arguments
    return {
        "request": call.request,
        "look": look,
        "outcome": outcome,
        "arguments": "" if arguments == {} else Markup(more_url=more_url).value(arguments),
        "result": call.result and _result(call.result, blame, masks),
    }


def _result(result: Result, blame: Address, masks: Masks) -> dict[str, Any]:
    blocks = [replace(block, data=masks.value(block.data)) for block in result.blocks]
    return {
        "failed": result.reply.failed,
        "mark": result.mark,
        "blame_url": blame(result.reference),
        "body": show_blocks(blocks, blame(result.reference, all=1)),
    }
