"""Tool calls under review: a call, the decision on it, and whether an edit fits the tool.

A tool that gets bad arguments fails only after the review is used up and its siblings have run, so
edits are checked first. Only what the edit breaks counts: middleware may add arguments, and a
question may show other arguments than the tool takes. `review_shapes` reads calls from a question.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from .values import same

KINDS = ("approve", "edit", "reject", "respond")
Tool = TypeVar("Tool")
NUL_ANSWER = "The answer holds a NUL character, which Postgres cannot store. Remove it."
# What HumanInTheLoopMiddleware puts before the reply to a call that a reviewer changed.
_NOTICE = re.compile(r".*? Executed instead: .*?(?:\n\nTool response:\n?|$(?!\n))", re.S)
_USUAL_NOTICE = "Note: a human reviewer replaced this tool call"


@dataclass(frozen=True, slots=True)
class Call:
    """A proposed tool call. `args` is plain JSON data, which `schema` describes if it is known."""

    name: str
    args: dict[str, Any]
    allowed: tuple[str, ...]
    description: str = ""
    schema: Any = None
    id: str = ""

    def is_same(self, name: Any, args: Any) -> bool:
        return self.name == name and same(self.args, args)

    def changed_by(self, decision: "ToolDecision") -> list[str]:
        """The arguments that differ in the decision."""
        before, after = self.args, decision.args
        return [
            name
            for name in before | after
            if name not in before or name not in after or not same(before[name], after[name])
        ]


@dataclass(frozen=True, slots=True)
class ToolDecision:
    """What is decided for one call. An edit has the `name` and all `args` that are to run."""

    kind: str
    name: str = ""
    args: dict[str, Any] = field(default_factory=dict)
    message: str = ""

    @property
    def runs(self) -> bool:
        return self.kind in ("approve", "edit")


@dataclass(frozen=True, slots=True)
class Toolbox(Generic[Tool]):
    """The tools of one graph, by name. `path` is None for an agent that a tool calls."""

    path: str | None
    agent: str
    tools: dict[str, Tool]


@dataclass(frozen=True, slots=True)
class EditedCall:
    """A call as an edit leaves it.

    `proposed` is None unless the same tool was called before the edit.
    `replaces` names the tool that was proposed, where the edit must name one of its fellows.
    """

    name: str
    args: dict[str, Any]
    proposed: dict[str, Any] | None = None
    replaces: str = ""


def edits_in_value(old: Any, new: Any) -> Iterator[EditedCall]:
    """The tool calls that an edit changes or adds, in messages or in a Send's argument."""
    before = {call["id"]: call for call in _calls_in(old)}
    untouched = list(_calls_in(old))
    for call in _calls_in(new):
        if any(same(call, other) for other in untouched):
            continue
        was = before.get(call["id"])
        if was and was["name"] == call["name"]:
            yield EditedCall(call["name"], call["args"], was["args"])
        else:
            yield EditedCall(call["name"], call["args"], replaces=was["name"] if was else "")


def _calls_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        if isinstance(value.get("name"), str) and isinstance(value.get("args"), dict):
            yield {"id": str(value.get("id")), "name": value["name"], "args": value["args"]}
            return
        value = list(value.values())
    for part in value if isinstance(value, list) else ():
        yield from _calls_in(part)


def tools_named(name: str, boxes: Sequence[Toolbox[Tool]], path: str, agent: str) -> list[Tool]:
    """The tools that a name may mean at a pause. Agents can each have their own of one name."""
    hidden = [box for box in boxes if box.path is None]
    for nearest in (
        [box for box in boxes if box.path == path],
        [box for box in hidden if box.agent == agent],
        hidden,
        boxes,
    ):
        if found := [box.tools[name] for box in nearest if name in box.tools]:
            return found
    return []


def unknown_tool(edit: EditedCall, boxes: Sequence[Toolbox[Any]], path: str, agent: str) -> str:
    """Why the edit cannot name this tool in place of the proposed one, or an empty string."""
    fellows = [Toolbox(box.path, box.agent, dict.fromkeys(box.tools, box)) for box in boxes]
    owners = tools_named(edit.replaces, fellows, path, agent)
    names = sorted({name for box in owners for name in box.tools})
    if not names or edit.name in names:
        return ""
    return f"There is no tool named {edit.name!r} here. There are: {', '.join(names)}."


def misfit(edit: EditedCall, problems: Sequence[str]) -> str:
    """The refusal, given the problem with each tool that the edit may mean."""
    if not problems or not all(problems):
        return ""
    return f"The arguments do not fit the tool {edit.name}: {problems[0]}"


def without_notice(content: Any, *, known_edited: bool = True) -> Any:
    """The tool's own part of the reply to a call that a reviewer changed.

    An application can reword the notice. Only the usual one is taken off unless `known_edited`.
    """
    if isinstance(content, list) and content:
        first = content[0].get("text") if isinstance(content[0], dict) else content[0]
        return content[1:] if without_notice(first, known_edited=known_edited) != first else content
    noticed = isinstance(content, str) and (known_edited or content.startswith(_USUAL_NOTICE))
    found = _NOTICE.match(content) if noticed else None
    return content[found.end() :] if found else content
