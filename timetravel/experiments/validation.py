"""Where an experiment starts, and the checks of a fork that need no graph code."""

from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from timetravel.accounts.masking import masked_field, restore_masked
from timetravel.archive.graph_match import Catalog, level_of
from timetravel.archive.history import ArchivedHistory
from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.history import State
from timetravel.formats.messages import is_conversation
from timetravel.formats.rows import Key
from timetravel.formats.values import Unreadable, plain
from timetravel.models import Graph, Thread
from timetravel.reviews.context import StateField
from timetravel.reviews.validation import check_storable, schema_problem
from timetravel.runner.protocol.forks import Fork, names_node

from .queries import paths_in

END = "__end__"
MAX_NAME = 200
NO_GRAPHS = (
    "No graph is loaded, so nothing can run. Start timetravel serve, or its workers, with "
    "--graphs langgraph.json or --graph module:attr."
)


class StartingPoint:
    """A checkpoint, and the graph that is to run from it: by default, the one that wrote it."""

    def __init__(self, thread: Thread, key: Key, graph: str = "") -> None:
        self.thread, self.key, self._chosen = thread, key, graph
        self.history, self.catalog = ArchivedHistory(thread), Catalog.for_experiments()

    @classmethod
    def find(
        cls, thread: Thread, checkpoint_id: str, ns: str | None, graph: str = ""
    ) -> "StartingPoint":
        stored = ArchivedHistory(thread).find(checkpoint_id, ns) if checkpoint_id else None
        if stored is None:
            raise Invalid("This thread has no such checkpoint.", field="checkpoint_id")
        return cls(thread, stored.key, graph)

    @cached_property
    def graph(self) -> Graph | None:
        if self._chosen:
            return next((g for g in self.catalog.usable if g.name == self._chosen), None)
        usable = self.catalog.usable
        if [graph.state for graph in usable] == [Graph.State.BROKEN] and not usable[0].info:
            return self.catalog.named_by(self.thread).graph or usable[0]  # no nodes to match by
        return self.catalog.match(self.thread).graph

    @cached_property
    def state(self) -> State:
        return self.history.state(self.key)

    @cached_property
    def level(self) -> dict[str, Any]:
        return level_of(self.graph, self.key.ns) if self.graph else {}

    @property
    def declared(self) -> dict[str, Any] | None:
        """The graph's own fields, or None where it takes any key or is not known."""
        fields = self.level.get("fields")
        return fields if fields and channels.ROOT not in fields else None

    @cached_property
    def fields(self) -> dict[str, StateField]:
        values = self.state.values
        known = self.declared or {
            name: {"messages": is_conversation(value)} for name, value in sorted(values.items())
        }
        return {
            name: StateField(name, name in values, values.get(name), **known[name])
            for name in known
        }

    @property
    def node_paths(self) -> list[str]:
        return paths_in(self.graph) if self.graph else []

    @cached_property
    def cannot_run(self) -> str:
        """Why no experiment can start here, or an empty string."""
        graph, usable = self.graph, ", ".join(found.name for found in self.catalog.usable)
        if not usable:
            return NO_GRAPHS
        if graph is None and self._chosen:
            return f"No graph is named {self._chosen!r}. Loaded: {usable}."
        if graph is None:
            return f"It cannot be told which graph wrote this thread. Choose one of {usable}."
        if graph.state == Graph.State.ABSENT:
            return f"The graph {graph} is not loaded. Add it to --graphs or --graph."
        if self.state.problem:
            return f"This checkpoint cannot be read: it is {self.state.problem.reason}."
        return graph.refusal("experiments")

    def require_runnable(self) -> None:
        if self.cannot_run:
            raise Invalid(self.cannot_run)

    @property
    def load_warning(self) -> str:
        """A warning if the graph failed to load. It is no refusal: the code may be mended."""
        graph = self.graph
        if graph is None or graph.state != Graph.State.BROKEN:
            return ""
        error = graph.edited.get("error", graph.error)
        return f"The graph {graph} failed to load, and will be tried again as it is now: {error}"


def check_fork(point: StartingPoint, fork: Fork) -> Fork:
    """Refuse a fork that cannot run. Returns it with stored values in place of masks in edits."""
    point.require_runnable()
    for part in ("edits", "updates", "input", "context", "configurable"):
        check_storable(getattr(fork, part), f"The fork's {part}", part)
    source, values = point.thread.source, point.state.values
    old = {name: plain(values[name]) for name in fork.edits if name in values}
    fork = replace(fork, edits=restore_masked(fork.edits, old, source))
    for part in ("updates", "input", "context", "configurable"):
        restore_masked(getattr(fork, part), None, source)  # refuses a mask that was pasted in
    for part in ("edits", "updates"):
        for name, value in getattr(fork, part).items():
            _check_field(point, part, name, value)
    for name in fork.unset:
        _check_field(point, "unset", name, None)
    if nodes := point.level.get("nodes"):
        _check_nodes([fork.as_node] if fork.as_node else [], [*nodes, channels.START], "as_node")
        _check_nodes(fork.goto, [*nodes, END], "goto")
    if paths := point.node_paths:
        for part in ("stop_before", "faults"):
            lost = [n for n in getattr(fork, part) if not any(names_node([n], p) for p in paths)]
            _check_nodes(lost, paths, part)
    if fork.input is not None and (fork.as_node or fork.goto):
        raise Invalid("New input restarts from START, so it takes no other route.", field="input")
    if fork.input is not None and point.key.ns:
        raise Invalid("New input restarts the whole graph: fork a top-level step.", field="input")
    return fork


def checked_name(name: str, of: str) -> str:
    if not 0 < len(name := " ".join(name.split())) <= MAX_NAME:
        raise Invalid(f"Give the {of} a name of up to {MAX_NAME} characters.", field="name")
    return name


def hint_for(name: str, known: list[str]) -> str:
    close = get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known) or 'none'}."


def _check_nodes(names: list[str], known: list[str], part: str) -> None:
    for name in names:
        if name not in known:
            raise Invalid(f"There is no node named {name!r}. {hint_for(name, known)}", field=part)


def _check_field(point: StartingPoint, part: str, name: str, value: Any) -> None:
    where, known = f"{part}.{name}", point.fields.get(name)
    if known is None and point.declared is not None:
        hint = hint_for(name, list(point.declared))
        raise Invalid(f"There is no field named {name!r} to edit. {hint}", field=where)
    if known is None:
        return
    if isinstance(known.value, Unreadable):
        raise Invalid(f"{name} cannot be read, so it cannot be edited.", field=where)
    if part == "updates" and point.declared and not known.reducer:
        raise Invalid(f"{name} has no reducer, so it can only be set.", field=where)
    if part == "edits" and (problem := schema_problem(known.schema, value)):
        problem = masked_field(name, problem, point.thread.source)
        raise Invalid(f"{name} must be {known.type or 'as declared'}: {problem}", field=where)
