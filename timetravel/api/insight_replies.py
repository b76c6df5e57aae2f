"""A conversation, a blame and a diagram as JSON, each beside its OpenAPI shape."""

from dataclasses import asdict
from typing import Any

from timetravel.access.masking import masks_for
from timetravel.archive.steps import Step
from timetravel.formats.masks import Masks
from timetravel.formats.rows import Key
from timetravel.formats.values import plain
from timetravel.insights.authors import KINDS, Author
from timetravel.insights.blame import LastSet, Version
from timetravel.insights.chat import Block, blocks_of
from timetravel.insights.conversation import Call, Conversation, Result, Turn
from timetravel.insights.diagram import Node
from timetravel.insights.reading import ABSENT
from timetravel.insights.usage import Usage

from .shapes import ANY, FLAG, PLACE, TEXT, TIME, WHOLE, many, maybe, one_of, page_of, record
from .threads import show_place

Json = dict[str, Any]

_USAGE = maybe(record(input=WHOLE, output=WHOLE, total=WHOLE, replies=WHOLE, complete=FLAG))
_BLOCKS = many(
    record(
        kind=one_of(["text", "reasoning", "image", "file", "data"]), text=TEXT, url=TEXT, data=ANY
    )
)
_RESULT = record(reference=TEXT, mark=maybe(TEXT), failed=FLAG, blocks=_BLOCKS)
_CALL = record(
    id=TEXT,
    name=TEXT,
    arguments=ANY,
    status=one_of(["answered", "failed", "unanswered", "invalid"]),
    result=maybe(_RESULT),
)
_TURN = record(
    index=WHOLE,
    reference=TEXT,
    role=TEXT,
    name=maybe(TEXT),
    mark=maybe(TEXT) | {"description": "`new` or `edited`, if this step did that."},
    usage=_USAGE,
    blocks=_BLOCKS,
    tool_calls=many(_CALL),
    unmatched_results=many(_RESULT),
)
CONVERSATION = record(
    **PLACE["properties"],
    field=maybe(TEXT),
    fields=many(TEXT),
    messages=WHOLE,
    removed=WHOLE,
    usage=record(step=_USAGE, thread=_USAGE),
    note=maybe(TEXT),
    unreadable=maybe(TEXT),
    **page_of(_TURN)["properties"],
)
_AUTHOR = record(
    kind=one_of(KINDS),
    names=many(TEXT),
    reason=maybe(TEXT),
    review=maybe(WHOLE),
    doubt=maybe(TEXT),
    trail=maybe(PLACE),
)
_VERSION = record(
    field=TEXT,
    **PLACE["properties"],
    step=maybe(WHOLE),
    time=maybe(TIME),
    by=_AUTHOR,
    removed=FLAG,
    value=ANY,
)
BLAME = record(**page_of(_VERSION)["properties"], note=maybe(TEXT))
DIAGRAM = record(
    **PLACE["properties"],
    graph=maybe(TEXT),
    gaps=FLAG,
    nodes=many(
        record(
            name=TEXT,
            visits=WHOLE,
            failures=WHOLE,
            current=FLAG,
            next=FLAG,
            failed=FLAG,
            asked=FLAG,
            step=maybe(PLACE),
            inside=maybe(PLACE),
        )
    ),
    edges=many(
        record(
            source=TEXT,
            target=TEXT,
            declared=FLAG,
            conditional=FLAG,
            guessed=FLAG,
            taken=WHOLE,
            next=FLAG,
        )
    ),
)


def _place(key: Key | None) -> Json | None:
    return show_place(key) if key else None


def _usage(usage: Usage | None) -> Json | None:
    return asdict(usage) | {"total": usage.total} if usage and usage.replies else None


def _blocks(blocks: list[Block]) -> list[Json]:
    return [{"kind": b.kind, "text": b.text, "url": b.url, "data": plain(b.data)} for b in blocks]


def _result(result: Result) -> Json:
    return {
        "reference": result.reference,
        "mark": result.mark or None,
        "failed": result.reply.failed,
        "blocks": _blocks(blocks_of(result.reply.content)),
    }


def _call(call: Call) -> Json:
    return {
        "id": call.request.id,
        "name": call.request.name,
        "arguments": plain(call.request.arguments),
        "status": call.status,
        "result": _result(call.result) if call.result else None,
    }


def _turn(turn: Turn) -> Json:
    return {
        "index": turn.index,
        "reference": turn.reference,
        "role": turn.role,
        "name": turn.name or None,
        "mark": turn.mark or None,
        "usage": _usage(turn.usage),
        "blocks": _blocks(turn.blocks),
        "tool_calls": list(map(_call, turn.calls)),
        "unmatched_results": list(map(_result, turn.strays)),
    }


def show_conversation(found: Conversation, turns: list[Turn]) -> Json:
    return show_place(found.key) | {
        "field": found.name or None,
        "fields": found.fields,
        "messages": found.count,
        "removed": found.removed,
        "usage": {"step": _usage(found.step_usage), "thread": _usage(found.thread_usage)},
        "note": found.note or None,
        "unreadable": found.problem.reason if found.problem else None,
        "results": list(map(_turn, turns)),
    }


def _change(name: str, step: Step | None, author: Author, value: Any, masks: Masks) -> Json:
    return show_place(step.key if step else None) | {
        "field": name,
        "step": step.step if step else None,
        "time": step.time if step else None,
        "by": {
            "kind": author.kind,
            "names": author.names,
            "reason": masks.text(author.reason) or None,
            "review": author.review,
            "doubt": author.doubt or None,
            "trail": _place(author.trail),
        },
        "removed": value is ABSENT,
        "value": None if value is ABSENT else plain(masks.value(value, (name,))),
    }


def show_version(name: str, version: Version, masks: Masks | None = None) -> Json:
    return _change(name, version.step, version.author, version.value, masks or masks_for(None))


def show_last_set(last: LastSet, masks: Masks | None = None) -> Json:
    return _change(last.name, last.step, last.author, last.value, masks or masks_for(None))


def show_node(node: Node) -> Json:
    return asdict(node) | {"step": _place(node.step), "inside": _place(node.inside)}
