"""The tabs of the step panel. Each `NAME_panel` gives the context of `threads/tabs/NAME.html`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import east_asian_width

from django.http import QueryDict
from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

from timetravel import markup
from timetravel.archive.history import ArchivedHistory, steps_of
from timetravel.formats import channels
from timetravel.formats.chat import Block, is_chat
from timetravel.formats.decoder import decode
from timetravel.formats.diffs import diff_fields
from timetravel.formats.english import counted
from timetravel.formats.masks import Masks
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Kind, Task, read_send
from timetravel.formats.values import Unreadable, one_line
from timetravel.markup import Markup, visible
from timetravel.models import Checkpoint
from timetravel.pages import step_url
from timetravel.threads import conversation
from timetravel.threads.blame import Blame, Version
from timetravel.threads.conversation import AnsweredCall, CallResult, Turn
from timetravel.threads.diagram import END, START, Diagram, Edge, Node, diagram_at, draw
from timetravel.threads.states import ABSENT

_MAX_TASKS = 100
_UNNAMED = {
    Kind.CALL: "An @task call",
    Kind.HANDLER: "An error handler",
    Kind.OUTSIDE: "An edit, input or answer from outside",
}
_MAX_CHARS = 8000
_MAX_BLOCKS = 30
_WINDOW, _BRIEF_WINDOW = 30, 10
_LONG_THREAD = 24
_MAX_CALLS = 25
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
_Address = Callable[..., str]
MAX_NODES, MAX_EDGES = 120, 300
_MAX_LABEL = 28
_ENDS = {START: "Start", END: "End"}
_LOOKS = ("idle", "next", "taken")  # of edges, from back to front
_CHARACTER, _PADDING = 7.6, 26


def changes_panel(
    history: ArchivedHistory, selected: Checkpoint, base: Checkpoint | None
) -> dict[str, Any]:
    panel = state_panel(history, selected)
    parent = Key(selected.ns, selected.parent_id) if selected.parent_id else None
    gap = None
    if not base and not (parent and history.stored(parent)):
        step = steps_of(history.thread).get(selected.key)
        if step and step.gap and step.gap.after_id:
            gap, parent = step.gap, Key(selected.ns, step.gap.after_id)
    before = history.state(earlier) if (earlier := base.key if base else parent) else None
    return panel | {
        "tasks": _tasks(history, selected.key),
        "spanned": gap and gap.length,
        "unseen": gap and gap.unseen,
        "base_problem": before and before.problem,
        "changes": diff_fields(before.shown if before else {}, panel["state"].shown),
    }


def state_panel(history: ArchivedHistory, selected: Checkpoint) -> dict[str, Any]:
    return {
        "state": history.state(selected.key),
        "fieldless": not history.shape(selected.ns).fields,
    }


def tasks_panel(history: ArchivedHistory, selected: Checkpoint) -> dict[str, Any]:
    outline = history.outline(selected.key)
    producing = history.producing_tasks(outline) if outline else []
    return {
        "producing": list(map(_TaskRow, producing[:_MAX_TASKS])),
        "tasks": _tasks(history, selected.key),
        "more_tasks": len(producing[_MAX_TASKS:]) + len(history.tasks(selected.key)[_MAX_TASKS:]),
    }


def metadata_panel(history: ArchivedHistory, selected: Checkpoint) -> dict[str, Any]:
    outline = history.outline(selected.key)
    return {
        "outline": outline,
        "metadata": outline.metadata if outline else {},
        "digest": bytes(selected.digest).hex(),
    }


def blame_panel(
    history: ArchivedHistory, selected: Checkpoint, query: QueryDict, masks: Masks
) -> dict[str, Any]:
    blame, links, key = Blame(history, selected.key), _Links(query, "blame"), selected.key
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


def conversation_panel(
    history: ArchivedHistory, selected: Checkpoint, query: QueryDict, masks: Masks
) -> dict[str, Any]:
    # A long thread opens with less, so that it opens as quickly as any.
    brief = not query.get("tab") and history.thread.checkpoint_count > _LONG_THREAD
    name = query.get("field", "")
    found = conversation.conversation_at(history, selected, name, masks, with_total=not brief)
    links, before = _Links(query, "conversation"), query.get("before", "")
    position = int(before[:9]) if before.isdecimal() and int(before[:9]) else None
    turns, earlier, later = found.window(position, _BRIEF_WINDOW if brief else _WINDOW)

    def blame(reference: str = "", **more: object) -> str:
        if not found.is_field:
            return links.to(found.key, "state", **more)
        return links.to(found.key, "blame", field=found.name, message=reference, **more)

    def window_to(end: int) -> str:
        index = found.starts[end] if end < len(found.starts) else ""
        return links.to(selected.key, field=found.name, before=index)

    return {
        "chat": found,
        "total_url": brief and links.to(selected.key, field=found.name),
        "borrowed": found.key != selected.key,
        "lists": [(name, links.to(selected.key, field=name)) for name in found.fields],
        "bubbles": [_bubble(turn, blame, masks) for turn in turns],
        "earlier": earlier and {"count": earlier, "url": window_to(earlier)},
        "later": later and {"count": later, "url": window_to(len(found.starts) - later + _WINDOW)},
        "first_url": earlier > _WINDOW and window_to(_WINDOW),
        "list_blame_url": blame(),
        "state_url": links.to(selected.key, "state"),
    }


def diagram_panel(
    history: ArchivedHistory, selected: Checkpoint, query: QueryDict
) -> dict[str, Any]:
    diagram, links = diagram_at(history, selected.key), _Links(query, "diagram")
    boxes = [
        _Box(
            node,
            links.to(node.step) if node.step else "",
            links.to(node.inside) if node.inside else "",
            [_exit(edge) for edge in diagram.edges if edge.source == node.name],
        )
        for node in diagram.nodes
    ]
    drawable = len(boxes) <= MAX_NODES and len(diagram.edges) <= MAX_EDGES
    return {
        "diagram": diagram,
        "boxes": boxes,
        "subgraphs": [box for box in boxes if box.inside_url],
        "enclosing_url": diagram.enclosing and links.to(diagram.enclosing),
        "legend": {
            "conditional": any(edge.conditional for edge in diagram.edges),
            "guessed": any(edge.guessed for edge in diagram.edges),
            "asked": any(node.asked for node in diagram.nodes),
            "failed": any(node.failed or node.failures for node in diagram.nodes),
        },
    } | (_draw(diagram, boxes) if drawable else {})


class _Links:
    """Makes addresses that lead out of a tab, and keep the timeline's own choices."""

    def __init__(self, query: QueryDict, tab: str) -> None:
        self._tab = tab
        self._kept = {name: query.get(name, "") for name in ("level", "find", "steps")}

    def to(self, key: Key, tab: str | None = None, **params: object) -> str:
        return step_url(key, self._tab if tab is None else tab, None, **self._kept, **params)


@dataclass(frozen=True, slots=True)
class _TaskRow:
    task: Task

    @property
    def name(self) -> str:
        return self.task.name or _UNNAMED.get(self.task.kind, "A task whose name is not stored")

    @property
    def status(self) -> str:
        task = self.task
        if task.finished or task.kind == Kind.OUTSIDE:
            return "done"
        if task.error is not None:
            return "failed"
        return "interrupted" if task.interrupts else "no result"

    @property
    def outputs(self) -> list[tuple[str, str, Any]]:
        """What it wrote or sent: each value with its label, and the field that it went to."""
        found = []
        for write in self.task.writes[:_MAX_TASKS]:
            if write.channel == channels.SENDS:
                node, argument = read_send(decode(write.value))
                found.append((f"sent to {node}", "", argument))
            elif channels.is_state(write.channel):
                found.append((f"wrote {write.channel}", write.channel, decode(write.value)))
        return found

    @property
    def routes(self) -> list[str]:
        triggers = [w.channel for w in self.task.writes if channels.is_trigger(w.channel)]
        return [channel.rpartition(":")[2] for channel in triggers]


def _tasks(history: ArchivedHistory, key: Key) -> list[_TaskRow]:
    return list(map(_TaskRow, history.tasks(key)[:_MAX_TASKS]))


def _glimpse(value: Any) -> str:
    if is_chat(value):
        return counted(len(value), "message")
    if isinstance(value, Unreadable):
        return f"Unreadable: {value.reason}"
    return one_line(value[:200] if isinstance(value, str | bytes | list) else value, 90) or '""'


def _entry(version: Version, name: str, links: _Links) -> dict[str, Any]:
    """One version in the Blame tab. A list, a record or prose shows only what changed in it."""
    value, before, key = version.value, version.before, version.step.key
    both = value is not ABSENT and before is not ABSENT
    changes = diff_fields({"": before}, {"": value}) if both else []
    partial = [change for change in changes if change.parts or change.words]
    verb = "Set" if before is ABSENT or version.author.kind == "unknown" else "Changed"
    return {
        "version": version,
        "verb": "Removed" if value is ABSENT else verb,
        "removed": value is ABSENT,
        "changes": partial,
        "step_url": links.to(key, ""),
        "state_url": links.to(key, "state"),
        "trail_url": version.author.trail and links.to(version.author.trail, field=name),
    }


def _blocks_html(blocks: list[Block], more_url: str, *, formatted: bool = False) -> SafeString:
    """A message's blocks as HTML, within a budget of characters.

    Only what a model wrote is `formatted`: a person's asterisks are meant as typed.
    """
    html, left, hidden = [], _MAX_CHARS, 0
    for block in blocks[:_MAX_BLOCKS]:
        if block.kind in markup.ATTACHMENTS:
            html.append(markup.attachment(block))
        elif block.kind == "data":
            html.append(format_html("<div>{}</div>", Markup(more_url=more_url).value(block.data)))
        else:
            text = block.text[:left]
            left, hidden = left - len(text), hidden + len(block.text) - len(text)
            if text or not block.text:
                html.append(markup.labelled(block, _words(text, formatted)))
    for count, noun in ((hidden, "more character"), (len(blocks[_MAX_BLOCKS:]), "more part")):
        if count:
            cut = '<span class="cut">{} not shown. <a href="{}">Show more</a></span>'
            html.append(format_html(cut, counted(count, noun), more_url))
    return mark_safe("".join(html))


def _words(text: str, formatted: bool) -> SafeString:
    if formatted:
        return format_html('<div class="markdown">{}</div>', markup.render(text))
    return format_html('<div class="prose">{}</div>', visible(text))


def _bubble(turn: Turn, blame: _Address, masks: Masks) -> dict[str, Any]:
    more_url = blame(turn.reference, all=1)
    return {
        "turn": turn,
        "side": turn.role if turn.role in ("human", "ai") else "aside",
        "speaker": _SPEAKERS.get(turn.role, turn.role.capitalize()),
        "blame_url": blame(turn.reference),
        "body": _blocks_html(turn.blocks, more_url, formatted=turn.role == "ai"),
        "calls": [_call(call, blame, more_url, masks) for call in turn.calls[:_MAX_CALLS]],
        "strays": [_result(result, blame, masks) for result in turn.strays[:_MAX_CALLS]],
        "left_out": len(turn.calls[_MAX_CALLS:]) + len(turn.strays[_MAX_CALLS:]),
        "more_url": more_url,
    }


def _call(call: AnsweredCall, blame: _Address, more_url: str, masks: Masks) -> dict[str, Any]:
    look, outcome = _OUTCOMES[call.status]
    arguments = call.request.arguments
    return {
        "request": call.request,
        "look": look,
        "outcome": outcome,
        "arguments": "" if arguments == {} else Markup(more_url=more_url).value(arguments),
        "result": call.result and _result(call.result, blame, masks),
    }


def _result(result: CallResult, blame: _Address, masks: Masks) -> dict[str, Any]:
    blocks = [replace(block, data=masks.value(block.data)) for block in result.blocks]
    return {
        "failed": result.reply.failed,
        "mark": result.mark,
        "blame_url": blame(result.reference),
        "body": _blocks_html(blocks, blame(result.reference, all=1)),
    }


@dataclass(slots=True)
class _Box:
    """A node as it is drawn and listed."""

    node: Node
    url: str
    inside_url: str
    exits: list[str]
    x: int = 0
    y: int = 0

    @property
    def name(self) -> str:
        return _name(self.node.name)

    @property
    def label(self) -> str:
        return self.name if len(self.name) <= _MAX_LABEL else self.name[: _MAX_LABEL - 1] + "…"

    @property
    def width(self) -> int:
        cells = sum(2 if east_asian_width(letter) in "WF" else 1 for letter in self.label)
        return round((cells * _CHARACTER + _PADDING) / 2) * 2

    @property
    def left(self) -> int:
        return -self.width // 2

    @property
    def terminal(self) -> bool:
        return self.node.name in _ENDS

    @property
    def look(self) -> str:
        node = self.node
        looks = {"visited": node.visits, "current": node.current, "next": node.next}
        looks |= {"asked": node.asked, "failed": node.failed}
        return " ".join(f"is-{name}" for name, applies in looks.items() if applies)

    @property
    def sign(self) -> str:
        """A mark for an error or a question, so that colour is never the only signal."""
        if self.node.failed or self.node.failures:
            return "✕"
        return "?" if self.node.asked else ""

    @property
    def badge(self) -> dict[str, int]:
        """The place and width of the count of its visits."""
        wide = self.node.visits > 99
        return {"left": -30, "width": 42, "x": -9} if wide else {"left": -18, "width": 28, "x": -4}

    @property
    def story(self) -> str:
        node, verb = self.node, "reached" if self.terminal else "ran"
        times = "once" if node.visits == 1 else counted(node.visits, "time")
        parts = {
            f"{verb} {times}": node.visits,
            "not reached": not (node.visits or node.next or node.current),
            "this step": node.current,
            "runs next": node.next,
            "raised an error": node.failed,
            "asked a question": node.asked,
            "raised an error earlier": node.failures,
        }
        return ", ".join(text for text, applies in parts.items() if applies)


def _name(node: str) -> str:
    return _ENDS.get(node) or visible(node)


def _exit(edge: Edge) -> str:
    notes = {"conditional": edge.conditional, "inferred": edge.guessed, "taken": edge.taken}
    said = ", ".join(note for note, applies in notes.items() if applies)
    return _name(edge.target) + (f" ({said})" if said else "")


def _draw(diagram: Diagram, boxes: list[_Box]) -> dict[str, Any]:
    widths = {box.node.name: box.width for box in boxes}
    links = [(edge.source, edge.target) for edge in diagram.edges]
    drawing = draw(widths, links, END)
    for box in boxes:
        slot = drawing.slots[box.node.name]
        box.x, box.y = round(slot.x), slot.top
    lines = [
        (edge, "taken" if edge.taken else "next" if edge.next else "idle", path)
        for edge, path in zip(diagram.edges, drawing.paths.values(), strict=True)
    ]
    # Small drawings shrink to fit a phone. Larger ones scroll, or their names could not be read.
    fit = "small" if drawing.width <= 440 else "medium" if drawing.width <= 700 else "large"
    lines.sort(key=lambda line: _LOOKS.index(line[1]))
    return {"drawing": drawing, "fit": fit, "looks": _LOOKS, "arrows": lines}
