"""The stories of threads and steps, in the words that lists and timelines use.

It reads derived columns of the archive only, which were masked when they were made.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from html import escape
from typing import NamedTuple

from django.utils.safestring import SafeString

from timetravel.archive import sql
from timetravel.archive.history import Step
from timetravel.archive.stories import is_current, lines_in
from timetravel.formats import channels, story
from timetravel.formats.english import counted, tally
from timetravel.formats.rows import Key
from timetravel.formats.story import Line, is_middleware
from timetravel.formats.values import one_line
from timetravel.markup import visible
from timetravel.models import Checkpoint, Thread

MAX_VALUES = 3
_STORIES = sql.Table(Checkpoint, only=("id", "story"))
# By a line's kind: its look, the words before its name, and a form for what comes after.
_WORDING = {
    story.HUMAN: ("human", "", "“{}”"),
    story.REPLY: ("reply", "", "“{}”"),
    story.CALL: ("call", "calls ", "({})"),
    story.HANDS_OVER: ("call", "asks the subagent ", ": “{}”"),
    story.SUBAGENT: ("reply", "", "“{}”"),
    story.RESULT: ("result", "", ": {}"),
    story.FAILED: ("bad", "✕ ", " failed: {}"),
    story.DECLINED: ("result", "", " did not run: a reviewer rejected it"),
    story.RAISED: ("bad", "✕ then ", " raised an error: {}"),
    story.TOOL_RAISED: ("bad", "✕ ", " failed: {}"),
    story.QUESTION: ("ask", "◆ asks ", "“{}”"),
    story.APPROVAL: ("ask", "◆ asks to approve ", "({})"),
    story.ANSWER: ("answer", "", ": {}"),
    story.MORE: ("result", "", "{}"),
}
# What a list says differently, since it has the status beside it and no step before it.
_IN_A_LIST = {story.RAISED: "✕ ", story.QUESTION: "", story.APPROVAL: ""}
_WHEN_EMPTY = {
    story.HUMAN: "(an empty message)",
    story.REPLY: "(an empty reply)",
    story.RESULT: " returned nothing",
    story.FAILED: " failed",
    story.ANSWER: "",
}


class Phrase(NamedTuple):
    """A line as it is shown: `name` is set off between the other two."""

    look: str
    before: str
    name: str
    after: str

    def __str__(self) -> str:
        return f"{self.before.removeprefix('✕ ')}{self.name}{self.after}"


def phrase_of(line: Line, under: str = "") -> Phrase:
    """A line in words. A tool's name is not repeated `under` a title that is its name."""
    look, before, form = _WORDING[line.kind]
    after = form.format(line.text)
    if not line.text:
        after = _WHEN_EMPTY.get(line.kind, after)
    if line.kind == story.ANSWER:
        return Phrase(look, visible(line.name), "", visible(after))
    if line.name == under != "" and line.kind in (story.RESULT, story.FAILED, story.TOOL_RAISED):
        return Phrase(look, before, "", visible(after.removeprefix(":").lstrip()))
    name = "" if line.kind == story.SUBAGENT else line.name
    if not name and line.kind in (story.RESULT, story.FAILED, story.DECLINED):
        before += "A tool"
    return Phrase(look, before, visible(name), visible(after))


def html_of(phrases: Iterable[Phrase]) -> SafeString:
    """Phrases as HTML. A template is slow at this, and a page has many."""
    return SafeString(
        " ".join(
            f'<span class="told {look}">{escape(before)}<b>{escape(name)}</b>{escape(after)}</span>'
            for look, before, name, after in phrases
        )
    )


def values_in(lines: Iterable[Line], known: Collection[str] = ()) -> str:
    """The first few values among the lines, but for those whose names are `known`."""
    values = [line for line in lines if line.kind == story.VALUE and line.name not in known]
    pairs = (f"{name}: {text}" if name else text for _, name, text in values[:MAX_VALUES])
    return visible(" · ".join(pairs))


def stories_of(thread: Thread, steps: Iterable[Step]) -> dict[Key, list[Line]]:
    """The lines of some of a thread's steps. None are shown that other masking rules made."""
    keys = {step.pk: step.key for step in steps}
    if not keys or not is_current(thread):
        return {}
    stored = _STORIES.select(f"WHERE id IN {sql.marks(keys)}", list(keys))
    return {keys[step.pk]: lines_in(step.story) for step in stored if step.story}


def own_nodes(nodes: Iterable[str]) -> list[str]:
    """The nodes that the application's author would know: no middleware, and no `__start__`."""
    return [node for node in nodes if node != channels.START and not is_middleware(node)]


class Gist:
    """What was asked in a thread, and how it ended or what it waits for."""

    def __init__(self, thread: Thread) -> None:
        self.thread, self._status = thread, thread.status
        stored = thread.story if is_current(thread) else None
        self._opening, self._closing, self._stands = (
            lines_in(stored, part) for part in ("opening", "closing", "stands")
        )

    @property
    def asked(self) -> str:
        """What a person first said, if it is a conversation."""
        said = (line.text for line in self._opening if line.kind == story.HUMAN and line.text)
        return visible(" · ".join(said))

    @cached_property
    def title(self) -> str:
        return self.asked or values_in(self._opening, self.thread.keys)

    @property
    def heading(self) -> str:
        return self.title or one_line(visible(self.thread.thread_id), 80) or "(empty ID)"

    @cached_property
    def ending(self) -> list[Phrase]:
        if self._status in ("interrupted", "failed") and self._stands:
            return [_in_a_list(line) for line in self._stands]
        closing = [] if self._closing == self._opening else self._closing
        phrases = [_in_a_list(line) for line in closing if line.kind != story.VALUE]
        if values := values_in(closing, self.thread.keys):
            phrases.append(Phrase("result", "", "", values))
        if self._status != "done" and (nodes := own_nodes(self.thread.next)):
            before = {"paused": "before ", "running": "in "}.get(self._status, "at ")
            phrases.insert(0, Phrase("call", before, visible(tally(nodes)[:80]), ""))
        return phrases

    @property
    def ending_html(self) -> SafeString:
        return html_of(self.ending)

    @property
    def outcome(self) -> str:
        return " · ".join(map(str, self.ending))

    @property
    def status(self) -> str:
        if self._status == "interrupted":
            approves = self._stands and self._stands[0].kind == story.APPROVAL
            return "waits for approval" if approves else "waits for an answer"
        if self.thread.stalled:
            return "paused · stalled"
        if self._status == "done" and (errors := self.thread.tool_errors):
            return f"done · {counted(errors, 'tool error')}"
        return self._status

    @property
    def turns(self) -> str:
        return counted(self.thread.turns, "turn") if self.thread.turns else ""

    @property
    def look(self) -> str:
        return "troubled" if self._status == "done" and self.thread.tool_errors else self._status

    @property
    def failed_tools(self) -> str:
        """The tools whose errors stopped it."""
        return visible(tally(line.name for line in self._stands if line.kind == story.TOOL_RAISED))

    @property
    def other_errors(self) -> str:
        """The tool errors that neither the status nor the ending has told of."""
        errors = self.thread.tool_errors
        told = sum(line.kind == story.TOOL_RAISED for line in self._stands)
        return counted(errors, "tool error") if self._status != "done" and errors > told else ""


def _in_a_list(line: Line) -> Phrase:
    phrase = phrase_of(line)
    return phrase._replace(before=_IN_A_LIST.get(line.kind, phrase.before))
