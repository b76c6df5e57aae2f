"""All that is known about a review before anybody decides it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from timetravel import conf
from timetravel.archive import open_reviews
from timetravel.archive.graph_match import Catalog, GraphMatch, level_of
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.channels import NULL_TASK, graph_path
from timetravel.formats.history import State
from timetravel.formats.messages import is_conversation
from timetravel.formats.questions import Expected, expected_answer
from timetravel.formats.review_shapes import ReviewShape, read_calls
from timetravel.formats.tasks import Kind
from timetravel.formats.tool_calls import Toolbox
from timetravel.formats.values import Unreadable, plain
from timetravel.models import Attempt, Decision, Graph, Review
from timetravel.runs.graphs.setup import GraphSetup
from timetravel.runs.served import limits
from timetravel.runs.unfinished import calls_sharing_a_task

NO_GRAPHS = (
    "No graph is loaded, so runs cannot be resumed. Start timetravel serve, or its workers, with "
    "--graphs langgraph.json or --graph module:attr."
)
# The usual names of a node that runs tools. They count too, since a function may wrap a ToolNode.
_TOOL_NODES = ("tools", "tool", "tool_node")


@dataclass(frozen=True, slots=True)
class StateField:
    """A state field that is set, declared by the graph, or both."""

    name: str
    is_set: bool
    value: Any = None
    schema: Any = None
    type: str = ""
    reducer: str = ""
    messages: bool = False


class ReviewContext:
    """A review with its state, graph and question, each read once and only if it is needed."""

    def __init__(self, review: Review) -> None:
        self.review, self.thread = review, review.thread
        self.history = ArchivedHistory(review.thread)
        self.catalog = Catalog()

    @cached_property
    def match(self) -> GraphMatch:
        return self.catalog.match(self.thread)

    @property
    def on_server(self) -> bool:
        """Whether the thread's server carries out decisions, so that no graph code is needed."""
        return bool(self.thread.source.server_url)

    @property
    def graph_name(self) -> str:
        graph = self.catalog.described(self.thread).graph
        return graph.name if graph else str(self.thread.keys.get("graph_id", ""))

    @cached_property
    def state(self) -> State:
        state = self.history.state(self.review.key)
        return replace(state, values=state.values | self._kept_edits) if self.on_server else state

    @property
    def _kept_edits(self) -> dict[str, Any]:
        """What earlier decisions set at this checkpoint. A server keeps that beside it."""
        key = self.review.key
        written = {w.channel for w in self.history.writes(key) if w.task_id == NULL_TASK}
        made = Decision.objects.filter(review__thread=self.thread, checkpoint_id=key.checkpoint_id)
        sent = made.filter(run__started_at__isnull=False).order_by("pk") if written else ()
        return {name: new for one in sent for name, new in one.edits.items() if name in written}

    @cached_property
    def expected(self) -> Expected:
        expected = expected_answer(self.review.interrupt, self.review.node)
        named = [(button.label, button.answer) for button in self.buttons]
        return replace(expected, choices=named) if named else expected

    @cached_property
    def calls(self) -> ReviewShape | None:
        return read_calls(self.review.interrupt)

    @cached_property
    def buttons(self) -> list[conf.ButtonConfig]:
        """The answers that the configuration names for this question."""
        if self.calls or self.review.kind != Review.Kind.INTERRUPT:
            return []
        graphs = {"", *open_reviews.graph_names(self.thread, self.catalog)}
        return [
            button
            for button in conf.current().buttons
            if button.node in ("", self.review.node) and button.graph in graphs
        ]

    @cached_property
    def declared(self) -> dict[str, Any] | None:
        """The graph's own fields, or None where it takes any key or is not known."""
        graph = self.catalog.described(self.thread).graph
        fields = level_of(graph, self.review.ns).get("fields") if graph else None
        return fields if fields and "__root__" not in fields else None

    @cached_property
    def tools(self) -> tuple[list[Toolbox[Any]], str, str]:
        """The schemas of the graph's tools, then the path and the agent that paused."""
        graph, outline = self.match.graph, self.history.outline(self.review.key)
        boxes = [Toolbox(**box) for box in graph.info.get("toolboxes", ())] if graph else []
        agent = outline.metadata.get("lc_agent_name") if outline else ""
        return boxes, graph_path(self.review.ns), str(agent or "")

    @cached_property
    def fields(self) -> dict[str, StateField]:
        values, declared = self.state.values, self.declared or {}
        fields = {}
        for name in [*declared, *sorted(values.keys() - declared.keys())]:
            info = declared.get(name) or {"messages": is_conversation(values.get(name))}
            fields[name] = StateField(name, name in values, values.get(name), **info)
        return fields

    @cached_property
    def argument(self) -> dict[str, StateField]:
        """The fields of the Send that is paused, which its node reads in place of the state."""
        question = open_reviews.question_of(self.review, self.history)
        argument = question.task.argument if question and question.task.kind == Kind.SEND else None
        items = argument.items() if isinstance(argument, dict) else ()
        return {
            name: StateField(name, True, value) for name, value in items if isinstance(name, str)
        }

    @cached_property
    def in_progress(self) -> list[str]:
        return open_reviews.in_progress(self.review, self.history)

    @cached_property
    def may_have_ended(self) -> list[str]:
        return open_reviews.may_have_ended(self.history)

    @cached_property
    def repeats(self) -> list[str]:
        """The nodes that have already been tried at this step, and would run again."""
        failed = {task.name or "?" for _, task in self.history.standing.failures}
        tried = Attempt.objects.filter(digest=Attempt.digest_of(self.review))
        if self.review.status == Review.Status.FAILED or tried.exists():
            failed = failed or {self.review.node}
        return sorted(failed.union(self.may_have_ended, self.in_progress))

    @cached_property
    def cannot_preview(self) -> str:
        """Why no graph code can be run for this review, or an empty string."""
        graph, usable = self.match.graph, self.catalog.usable
        if not (capabilities := self.thread.source.capabilities).can_resume:
            return capabilities.why_no_decisions
        if self._unreadable:
            return self._unreadable
        if self.on_server:  # a rehearsal there writes to a scratch thread
            read_only = conf.read_only() or self.thread.source.read_only
            return f"The source {self.thread.source} is read-only." if read_only else ""
        if self._behind_its_server:
            return self._behind_its_server
        if not usable:
            return NO_GRAPHS
        if graph and graph.state == Graph.State.ABSENT:
            return f"The graph {graph} is not loaded. Add it to --graphs or --graph."
        if graph and graph.state == Graph.State.BROKEN:
            return f"The graph {graph} failed to load: {graph.error}"
        if graph:
            return graph.refusal("live")
        if self.match.candidates:
            names = ", ".join(found.name for found in self.match.candidates)
            return f"This thread fits several graphs ({names}). Choose the one that wrote it."
        for found in usable:
            if found.state == Graph.State.LOADING:
                return "The graphs are still loading. Try again in a moment."
            if found.state == Graph.State.WAITING:
                return (
                    f"No loaded graph has this thread's nodes, and {found} is not built yet: "
                    f"{found.error}"
                )
            if found.state == Graph.State.BROKEN:
                return f"No loaded graph has this thread's nodes, and {found} failed: {found.error}"
        return "No loaded graph has this thread's nodes. Choose the one that wrote it, or add it."

    @cached_property
    def _behind_its_server(self) -> str:
        return limits.why_behind_its_server(self.thread, self.history)

    @property
    def needs_graph_code(self) -> bool:
        """Whether it takes a loaded graph to carry out a decision."""
        return not (self.hands_over or self.on_server or self._behind_its_server)

    def why_not_editable(self, name: str, *, argument: bool = False) -> str:
        """Why the thread's server could not set this field, or an empty string."""
        if not self.on_server:
            return ""
        if argument or self.review.ns:
            return limits.NO_ARGUMENT_EDITS if argument else limits.NO_SUBGRAPH_EDITS
        known = self.fields.get(name) or StateField(name, False)
        return limits.why_no_edit(self.thread.source, name, known.value, known.schema)

    @property
    def edit_limits(self) -> list[str]:
        """Each reason for which the thread's server could not set a field of the state."""
        return list(dict.fromkeys(filter(None, map(self.why_not_editable, self.fields))))

    @property
    def cannot_save(self) -> str:
        """Why edits cannot be saved without resuming, or an empty string."""
        return limits.NO_SAVING if self.on_server else ""

    @cached_property
    def cannot_resume(self) -> str:
        """Why the thread's server could not go on safely, or an empty string. The run can be ended.

        Resuming runs every unfinished task again, also one that has called the review's subgraph.
        """
        review = self.review
        if not self.on_server or self.hands_over or review.status not in Review.WAITING:
            return ""
        graph = self.catalog.described(self.thread).graph
        for head in self.history.standing.heads:
            if head == review.key and review.kind == Review.Kind.BREAKPOINT:
                continue  # no call has been made yet
            level = level_of(graph, head.ns) if graph else {}
            nodes = level.get("tool_nodes", self.history.next_nodes(head))
            if tools := calls_sharing_a_task(self.history, head, {*nodes, *_TOOL_NODES}):
                guards = GraphSetup(self.match.graph or Graph(name=self.graph_name)).guards()
                question = plain(review.interrupt.value)
                if reason := limits.why_no_resume(tools, guards.trusts_tool, question):
                    return reason
        return ""

    @property
    def can_end(self) -> bool:
        """Whether rejecting may end the run. A question is rejected by an answer, if it can be."""
        return self.review.kind == Review.Kind.BREAKPOINT or bool(self.cannot_resume)

    @property
    def _unreadable(self) -> str:
        for problem in (self.state.problem, self.review.interrupt.value):
            if isinstance(problem, Unreadable):
                return f"This checkpoint cannot be read: it is {problem.reason}."
        return ""

    @property
    def hands_over(self) -> bool:
        source = self.thread.source
        return source.hand_over and source.capabilities.live

    @property
    def cannot_run(self) -> str:
        """Why a decision could not be carried out, or an empty string."""
        if conf.read_only():
            return "This server was started with --read-only, so it resumes nothing."
        if self.hands_over:
            return self._unreadable or self._behind_its_server
        if self.thread.source.read_only:
            return f"The source {self.thread.source} is read-only, so its runs cannot be resumed."
        stuck = self.thread.reviews.filter(status=Review.Status.STUCK).exclude(pk=self.review.pk)
        if self.review.kind == Review.Kind.INTERRUPT and stuck.exists():
            return (
                "Another step of this thread did not finish, and answering could run it again. "
                "Deal with that first: it is in the queue, as needing attention."
            )
        return self.cannot_preview
