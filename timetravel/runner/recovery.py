"""Getting past a step that did not finish: results that a person gives, and ending the run."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, wraps
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langgraph._internal._typing import MISSING
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import _runner
from langgraph.pregel._algo import task_path_str
from langgraph.types import PregelExecutableTask

from timetravel.errors import Conflict, Invalid, first_line
from timetravel.formats.channels import BY_HAND, NULL_TASK, ROOT, RUN_TAG
from timetravel.formats.rows import Key
from timetravel.runner.protocol.jobs import Ending, GivenReply, LiveJob, StandIn
from timetravel.runner.savers.scratch import fill_scratch, serializer_for

from .checkpoints import ThreadReader, require_stored_tasks
from .current import Ambient
from .dry_run import Plan, end_run, rehearse, require_later_clock
from .edit import is_keyed_root, require_delta_history, require_valid_model
from .fields import StateChannel, editable_fields
from .loader import Graph
from .parallel_calls import noted_replies
from .pauses import find_head
from .recordings import raising, returning
from .rollback import load_checkpoint, standalone_copy
from .values import Misfit, coerce


class StandIns:
    """Results that take the place of tasks in a live run.

    They are put in as LangGraph starts each task, and not written to the store beforehand. So the
    node's own edges are followed with the run's real context, and a subgraph that a tool calls is
    reached though it cannot be found from its graph.
    """

    def __init__(self, given: Sequence[StandIn], run_id: int) -> None:
        self.unused = list(given)
        self._run_id = run_id
        self._updates: dict[tuple[Key, str], dict[str, Any]] = {}

    async def check(self, graph: Graph, plan: Plan) -> None:
        """Refuses a result that the state cannot take, which LangGraph would store for good."""
        job = plan.paused.job
        scratch = ThreadReader(graph, fill_scratch(job, plan.serde), job.thread_id)
        for given in self.unused:
            if given.partial:
                self._note_replies(plan, given)
                continue
            if given.replies:
                replies = await noted_replies(scratch, given.key, given.path)
                replies += [_tool_message(reply, self._run_id) for reply in given.replies]
                self._updates[given.key, given.path] = {given.field: replies}
                continue
            try:
                self._updates[given.key, given.path] = await self._node_update(scratch, given)
            except (Misfit, Invalid) as error:
                cause = str(error).removeprefix("The edit is refused: ").rstrip(".")
                message = f"The result for {given.node} is refused: {cause}."
                raise Invalid(message, field="results") from None

    def _note_replies(self, plan: Plan, given: StandIn) -> None:
        """The task's ledger then gives these in place of making their calls."""
        for ledger in plan.ledgers.values():
            ns = ledger.place["configurable"]["checkpoint_ns"]
            if (ns, ledger.path) == (given.key.ns, given.path):
                ledger.by_hand = {r.call_id: _tool_message(r, self._run_id) for r in given.replies}
                return
        raise Conflict(f"The calls of {given.node} cannot be told apart. End the run instead.")

    async def _node_update(self, scratch: ThreadReader, given: StandIn) -> dict[str, Any]:
        graph = scratch.graph_at(given.key.ns)
        if not isinstance(graph, CompiledStateGraph):
            raise Misfit("its state is not declared in a StateGraph that can be found from here")
        _require_way_on(graph, given)
        values, fields = await scratch.values(given.key), editable_fields(graph)
        if is_keyed_root(fields, values):
            typed = {
                name: coerce(name, data, None, StateChannel())
                for name, data in given.update.items()
            }
            return {ROOT: values[ROOT] | typed} if typed else {}
        if unknown := given.update.keys() - fields.keys():
            raise Misfit(f"the state has no field {min(unknown)!r}. It has {', '.join(fields)}")
        update = {
            name: coerce(name, data, None, fields[name]) for name, data in given.update.items()
        }
        beside = [write[1:] for write in await scratch.writes(given.key) if write[0] != NULL_TASK]
        for (key, path), other in self._updates.items():
            if key == given.key and path != given.path:
                beside += other.items()
        after = {
            name: _reduced(graph, name, values, [v for to, v in beside if to == name] + [value])
            for name, value in update.items()
        }
        require_valid_model(graph.builder.state_schema, values, after)
        return update

    def replace(self, task: PregelExecutableTask) -> PregelExecutableTask:
        """The task to run: this one, or its stand-in."""
        started_at = Key(*next(reversed(task.config["configurable"]["checkpoint_map"].items())))
        for given in list(self.unused):
            if (given.key.ns, given.node) != (started_at.ns, task.name):
                continue
            if given.key != started_at:
                raise Conflict(f"{task.name} began anew, so it was stopped before it could act.")
            if task_path_str(task.path[:2]) == f"~{given.path}":
                self.unused.remove(given)
                if given.partial:
                    return task
                if given.error:
                    return raising(task, given.error)
                update = self._updates[given.key, given.path]
                return returning(task, list(update.items()), goto=given.goto)
        return task

    @contextmanager
    def in_place(self) -> Iterator[None]:
        _install()
        with _current.holding(self):
            yield


_current: Ambient[StandIns] = Ambient("timetravel_stand_ins")


@cache
def _install() -> None:
    def standing_in(run_task: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(run_task)
        def run(task: PregelExecutableTask, *args: Any, **options: Any) -> Any:
            current = _current.get()
            return run_task(current.replace(task) if current else task, *args, **options)

        return run

    for name in ("run_with_retry", "arun_with_retry"):
        setattr(_runner, name, standing_in(getattr(_runner, name)))


def _require_way_on(graph: CompiledStateGraph[Any], given: StandIn) -> None:
    """A node that routes with `Command(goto)` has no edge to follow, so the run would just end."""
    if given.error:
        if f"__error_handler__{given.node}" not in graph.nodes:
            raise Misfit("it has no error handler, so an error would only fail the run again")
        return
    node = graph.builder.nodes.get(given.node)
    ends = list(node.ends or ()) if node else []
    if ends and given.goto not in ends:
        raise Misfit(f"it chooses the next node itself, so choose one of {', '.join(ends)}")
    if given.goto and not ends:
        raise Misfit("its own edges say which node is next, so do not choose one")


def _reduced(graph: Graph, name: str, values: dict[str, Any], updates: list[Any]) -> Any:
    spec: Any = graph.channels[name]
    channel = spec.from_checkpoint(values.get(name, MISSING))
    try:
        channel.update(updates)
        return channel.get()
    except Exception as error:
        raise Misfit(f"writing it to {name} raised {first_line(error)}") from None


def _tool_message(reply: GivenReply, run_id: int) -> ToolMessage:
    """Its metadata, which no model is sent, tells it from one that the tool returned."""
    return ToolMessage(
        reply.text,
        id=str(uuid.uuid4()),
        tool_call_id=reply.call_id,
        name=reply.tool or None,
        status="error" if reply.failed else "success",
        response_metadata={RUN_TAG: run_id, BY_HAND: True},
    )


async def rehearse_ending(graph: Graph, job: LiveJob, *, ending: Ending) -> Plan:
    """Plans one checkpoint with nothing left to run, and a reply to each open tool call.

    It holds the results of the step's finished tasks.
    """
    live, serde = find_head(job), serializer_for(graph, job)
    require_later_clock(job)
    scratch = ThreadReader(graph, fill_scratch(job, serde), job.thread_id)
    await require_stored_tasks(scratch, live)
    require_delta_history(graph, await load_checkpoint(scratch, live.key), live)
    trial = Plan(live, serde, dict(job.heads))
    await end_run(scratch, trial)
    head = await standalone_copy(scratch, trial.key, live, "update")
    checkpoint, noted = head.checkpoint, await noted_replies(scratch, live.key)
    for name, value in (await scratch.values(trial.key)).items():
        if isinstance(value, list) and (closed := _with_replies(value, ending, noted, job.run_id)):
            delta = isinstance(graph.channels[name], DeltaChannel)
            checkpoint["channel_values"][name] = _DeltaSnapshot(closed) if delta else closed
            latest = max(checkpoint["channel_versions"].values())
            version = scratch.saver.get_next_version(latest, None)
            checkpoint["channel_versions"][name] = head.new_versions[name] = version
    return Plan(live, serde, {"": head.key.checkpoint_id}, changes=[head], abandons=True)


async def rehearse_decision(graph: Graph, job: LiveJob) -> Plan:
    """A rejection also answers the open tool calls, or no model would take the next turn."""
    plan = await rehearse(graph, job)
    if job.action != "reject" or job.edits:
        return plan
    ending = Ending([], "A person rejected this step and ended the run. This call has no result.")
    values = plan.state.values() if isinstance(plan.state, dict) else [plan.state]
    if not any(isinstance(v, list) and _with_replies(v, ending, [], job.run_id) for v in values):
        return plan
    ended = await rehearse_ending(graph, job, ending=ending)
    return replace(plan, heads=plan.heads | ended.heads, changes=ended.changes)


def _with_replies(
    messages: list[Any], ending: Ending, noted: list[ToolMessage], run_id: int
) -> list[Any]:
    """The conversation with its last calls all answered, or an empty list if they already are."""
    asking = [at for at, message in enumerate(messages) if _calls_of(message)]
    if not asking:
        return []
    request, after = messages[asking[-1]], asking[-1] + 1
    answered = {_reply_to(message) for message in messages[after:]}
    while after < len(messages) and _reply_to(messages[after]):
        after += 1
    known = {reply.call_id: reply for reply in ending.replies}
    added: list[Any] = []
    for call in _calls_of(request):
        if call["id"] in answered:
            continue
        reply = known.get(call["id"]) or GivenReply(
            call["id"], call.get("name", ""), ending.note, True
        )
        if own := next((said for said in noted if said.tool_call_id == call["id"]), None):
            added.append(own.model_copy(update={"id": own.id or str(uuid.uuid4())}))
        elif isinstance(request, dict):
            added.append({"role": "tool", "tool_call_id": reply.call_id, "content": reply.text})
        else:
            added.append(_tool_message(reply, run_id))
    return [*messages[:after], *added, *messages[after:]] if added else []


def _calls_of(message: Any) -> list[Any]:
    calls: Any = message.tool_calls if isinstance(message, AIMessage) else None
    if isinstance(message, dict) and message.get("role") == "assistant":
        calls = message.get("tool_calls")
    return [call for call in calls or () if isinstance(call, dict) and call.get("id")]


def _reply_to(message: Any) -> str | None:
    if isinstance(message, dict):
        return message.get("tool_call_id")
    return getattr(message, "tool_call_id", None)
