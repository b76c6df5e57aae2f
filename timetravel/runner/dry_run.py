"""Rehearsing a change to a live thread on a scratch copy, which gives a Plan. No node runs."""

import copy
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import END

from timetravel.errors import Invalid
from timetravel.formats.channels import BY_HAND, INTERRUPT, NULL_TASK, RESUME, ROOT, RUN_TAG
from timetravel.formats.review_shapes import ReviewShape, edits_in_answer, read_calls
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Kind, Task
from timetravel.formats.tool_calls import NUL_ANSWER
from timetravel.formats.values import brings_nul, plain

from . import checkpoints
from .checkpoints import Change, NewCheckpoint, NewWrites, ThreadReader
from .compat import Graph
from .edit import amend, blame, edit_metadata, require_delta_history, standalone_copy
from .error_codes import invalid
from .parallel_calls import Ledger, noted_replies, read_ledgers
from .pauses import Paused, find_head, find_pause
from .protocol.jobs import Ending, GivenReply, LiveJob, Pause
from .savers.scratch import scratch_reader, serializer_for
from .tools import require_fitting
from .values import equal, members, merge, require_fitted, shown

# Ending a step can release deferred nodes and the successors of finished ones.
_MAX_CLEARED_STEPS = 10


@dataclass(slots=True)
class Plan:
    """The rows to write before acting, and where the thread stands once they are written."""

    paused: Paused
    serde: SerializerProtocol
    heads: dict[str, str]
    task_id: str = ""
    interrupt_id: str = ""
    changes: list[Change] = field(default_factory=list)
    edited: dict[str, Any] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    next: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)  # the IDs that an edit changed
    ledgers: dict[str, Ledger] = field(default_factory=dict)
    state: Any = None  # the root graph's
    abandons: bool = False  # the head's pending work is dropped, so it need not even load

    @property
    def key(self) -> Key:
        return Key(self.paused.key.ns, self.heads[self.paused.key.ns])


async def rehearse_decision(graph: Graph, job: LiveJob) -> Plan:
    """Plan a decision. A rejection also answers the open tool calls, as models require."""
    _require_sense(job)
    plan = await rehearse_at(graph, serializer_for(graph, job), find_pause(job))
    if job.action != "reject" or job.edits:
        return plan
    ending = Ending([], "A person rejected this step and ended the run. This call has no result.")
    values = plan.state.values() if isinstance(plan.state, dict) else [plan.state]
    if not any(isinstance(v, list) and _with_replies(v, ending, [], job.run_id) for v in values):
        return plan
    ended = await rehearse_ending(graph, job, ending=ending)
    return replace(plan, heads=plan.heads | ended.heads, changes=ended.changes)


async def rehearse_at(graph: Graph, serde: SerializerProtocol, paused: Paused) -> Plan:
    """Plan the job's edits, and then its resuming, saving or rejecting."""
    job = paused.job
    require_later_clock(job)
    scratch = scratch_reader(graph, job, serde)
    await checkpoints.require_stored_tasks(scratch, paused)
    checkpoints.require_answerable(scratch, paused)
    plan = Plan(paused, serde, dict(job.heads))
    if paused.question:
        plan.task_id = paused.question.task.id or ""
        plan.interrupt_id = paused.question.interrupt.id or ""
    if job.edits or job.argument_edits:
        await _amend(scratch, plan)
    elif paused.question:
        await _recover(scratch, plan)
        await _repeat_questions(scratch, plan, only_if_lost=True)
    if job.action == "resume":
        for ns, head in plan.heads.items():
            await checkpoints.require_valid_input(scratch, Key(ns, head))
        plan.paused = replace(paused, job=replace(job, answer=_checked_answer(scratch, paused)))
        plan.ledgers = await read_ledgers(scratch, paused, plan.heads, plan.renamed)
        await _clear_bare_answer(scratch, plan)
    if job.action == "reject":
        await _end_run(scratch, plan)
    else:
        plan.next = sorted(t.name or "?" for t in paused.tasks if t.scheduled and not t.finished)
    values = await scratch.values(Key("", plan.heads[""]))
    plan.state = values.get(ROOT, values)
    return plan


async def rehearse_ending(graph: Graph, job: LiveJob, *, ending: Ending) -> Plan:
    """Plan the end of a run: one checkpoint with nothing left to run.

    It holds the results of the step's finished tasks, and a reply to each open tool call.
    """
    live, serde = find_head(job), serializer_for(graph, job)
    require_later_clock(job)
    scratch = scratch_reader(graph, job, serde)
    await checkpoints.require_stored_tasks(scratch, live)
    require_delta_history(graph, await scratch.load(live.key), live)
    trial = Plan(live, serde, dict(job.heads))
    await _end_run(scratch, trial)
    head = await standalone_copy(scratch, trial.key, live, "update")
    checkpoint, noted = head.checkpoint, await noted_replies(scratch, live.key)
    for name, value in (await scratch.values(trial.key)).items():
        if isinstance(value, list) and (closed := _with_replies(value, ending, noted, job.run_id)):
            checkpoints.set_values(graph, scratch.saver, checkpoint, {name: closed})
            head.new_versions[name] = checkpoint["channel_versions"][name]
    return Plan(live, serde, {"": head.key.checkpoint_id}, changes=[head], abandons=True)


def notes_on(plan: Plan) -> list[str]:
    """What a person should know about a plan before confirming it."""
    action = plan.paused.job.action
    acting = {"resume": _on_resuming, "reject": _on_rejecting}.get(action)
    notes = [*(_on_edits(plan) if plan.edited else ()), *(acting(plan) if acting else ())]
    return list(dict.fromkeys(notes))


def require_later_clock(job: LiveJob) -> None:
    if str(uuid6()) <= max(job.heads.values()):
        raise Invalid(
            "The thread's head is dated later than this machine's clock, so new checkpoints would "
            "be ignored: correct the clock, or try again later."
        )


def given_message(reply: GivenReply, run_id: int) -> ToolMessage:
    """A reply that a person gave. Its metadata, which no model is sent, marks it as such."""
    return ToolMessage(
        reply.text,
        id=str(uuid.uuid4()),
        tool_call_id=reply.call_id,
        name=reply.tool or None,
        status="error" if reply.failed else "success",
        response_metadata={RUN_TAG: run_id, BY_HAND: True},
    )


def _checked_answer(scratch: ThreadReader, paused: Paused) -> Any:
    """The answer to send. Raises if the store cannot hold it, or a tool cannot take it."""
    question, answer = paused.question, copy.deepcopy(paused.job.answer)
    if question is None:
        return answer
    if _on_postgres(scratch.root, paused) and brings_nul(answer, plain(question.interrupt.value)):
        raise Invalid(NUL_ANSWER, field="answer")
    asked = read_calls(question.interrupt)
    require_fitting(scratch.root, paused, list(edits_in_answer(asked, answer)), "answer")
    if asked and asked.echoed_arguments:
        loaded = scratch.saver.serde.loads_typed(question.stored)
        value = loaded[question.position].value if isinstance(loaded, list) else None
        _restore_arguments(asked, answer, value if isinstance(value, list) else [value])
    return answer


def _on_postgres(graph: Graph, paused: Paused) -> bool:
    """Whether the store is Postgres. For a mirrored thread, only its saver shows that."""
    row, saver = paused.history.row(paused.key), graph.checkpointer
    kinds = type(getattr(saver, "wrapped", saver)).__mro__
    return bool(row and row.body.codec == "jsonb") or any(
        kind.__module__.startswith("langgraph.checkpoint.postgres") for kind in kinds
    )


def _restore_arguments(asked: ReviewShape, answer: Any, requests: list[Any]) -> None:
    """Give an Agent Inbox answer's arguments their types back, since its node acts on them."""
    originals = requests
    for key in asked.echoed_arguments:
        originals = [(members(outer) or {}).get(key) for outer in originals]
    for call, action in asked.actions(answer):
        for original in originals:
            if equal(shown(original), call.args):
                with blame("answer"):
                    action["args"] = merge(action["args"], original, call.name)
                    require_fitted(action["args"])
                break


def _require_sense(job: LiveJob) -> None:
    edits = job.edits or job.argument_edits
    at_breakpoint = isinstance(job.at, Pause) and job.at.kind == "breakpoint"
    if job.action == "save" and not edits:
        raise Invalid("There is nothing to save: change a field first.")
    if job.action == "reject" and not at_breakpoint:
        raise Invalid(
            "Only a breakpoint can be rejected: give the question an answer that refuses."
        )
    if job.action == "reject" and edits and job.key.ns:
        raise Invalid("Rejecting discards a subgraph's state: reject without edits.")
    if at_breakpoint and job.answer is not None:
        raise Invalid("A breakpoint takes no answer: edit the state instead.", field="answer")


async def _add(change: Change, scratch: ThreadReader, plan: Plan) -> None:
    await change.write(scratch.saver, scratch.thread_id)
    plan.changes.append(change)


async def _amend(scratch: ThreadReader, plan: Plan) -> None:
    amendment = await amend(scratch, plan.paused)
    plan.heads[plan.key.ns] = amendment.checkpoint.key.checkpoint_id
    plan.edited, plan.added, plan.renamed = amendment.edited, amendment.added, amendment.renamed
    if plan.paused.question:
        plan.task_id = amendment.renamed[plan.task_id]
        plan.interrupt_id = amendment.renamed[plan.interrupt_id]
    plan.changes += amendment.carried
    await _repeat_questions(scratch, plan, only_if_lost=False)
    # Last, so that a crash never leaves a head without the work that was finished.
    plan.changes.append(amendment.checkpoint)


async def _recover(scratch: ThreadReader, plan: Plan) -> None:
    """Drop a stored answer that made its node raise, or the node would get it again."""
    question = plan.paused.question
    if not question or not question.crashed:
        return
    for task_id, channel, answers in await scratch.writes(plan.key):
        if (task_id, channel) == (plan.task_id, RESUME):
            kept = [(RESUME, answers[: question.number])]
            await _add(NewWrites(plan.key, task_id, _path(question.task), kept), scratch, plan)


async def _repeat_questions(scratch: ThreadReader, plan: Plan, *, only_if_lost: bool) -> None:
    """Copy a subgraph's questions to each enclosing task, since LangGraph checks the root's IDs.

    They are lost if an edit was cut short between these rows and its checkpoint.
    """
    history, inner, key = plan.paused.history, plan.paused.key, plan.key
    while (outline := history.outline(inner)) and (outer := outline.enclosing):
        asked = await scratch.open_questions(key)
        caller = _caller(history.tasks(outer), inner.ns)
        known = {question.id for question in await scratch.open_questions(outer)}
        if asked and caller and caller.id and not (only_if_lost and plan.interrupt_id in known):
            repeat = NewWrites(outer, caller.id, _path(caller), [(INTERRUPT, asked)])
            await _add(repeat, scratch, plan)
        inner = key = outer


def _caller(tasks: Sequence[Task], ns: str) -> Task | None:
    step = next(step for step in reversed(ns.split("|")) if not step.isdigit())
    node, _, task_id = step.partition(":")
    callers = (t for t in tasks if not t.finished and (t.id == task_id or not task_id))
    return next((task for task in callers if task_id or task.name == node), None)


def _path(task: Task) -> str:
    return next((write.task_path for write in task.writes if write.task_path), "")


async def _clear_bare_answer(scratch: ThreadReader, plan: Plan) -> None:
    """Drop a stored answer that was sent without an ID, or it would answer the next question."""
    root = Key("", plan.heads[""])
    for task_id, channel, value in await scratch.writes(root):
        if (task_id, channel) == (NULL_TASK, RESUME) and value is not None:
            await _add(NewWrites(root, NULL_TASK, "", [(RESUME, None)]), scratch, plan)


async def _end_run(scratch: ThreadReader, plan: Plan) -> None:
    """Plan checkpoints that clear the pending steps, until nothing is left to run."""
    graph, config = (
        checkpoints.unvalidated(scratch.root, scratch.saver),
        checkpoints.address(scratch.thread_id, ""),
    )
    for _ in range(_MAX_CLEARED_STEPS):
        before = await scratch.saver.aget_tuple(config)
        await graph.aupdate_state(config, None, as_node=END)
        after = await scratch.saver.aget_tuple(config)
        if before is None or after is None:
            raise invalid("moved")
        old, new = before.checkpoint["channel_versions"], after.checkpoint["channel_versions"]
        metadata = {**edit_metadata(plan.paused, before.metadata), **after.metadata}
        ending = NewCheckpoint(
            Key("", before.checkpoint["id"]),
            after.checkpoint,
            cast(CheckpointMetadata, metadata),
            {name: version for name, version in new.items() if old.get(name) != version},
        )
        await _add(ending, scratch, plan)
        plan.heads[""] = after.checkpoint["id"]
        if not await scratch.tasks(ending.key):
            return
    raise Invalid("This run cannot be ended without running a node: end it from its application.")


def _on_edits(plan: Plan) -> Iterator[str]:
    paused = plan.paused
    if plan.next:
        yield f"An edit does not redo routing that was already chosen: {_names(plan.next)} is next."
    if paused.question:
        yield (
            "An edit does not refresh the stored question. The node starts again with the edited "
            "state, and the answer goes to whatever it asks then."
        )
    if paused.job.edits and any(task.kind == Kind.SEND for task in paused.released):
        yield "A Send's worker sees only its own argument, not edits to the state."
    if plan.added:
        yield f"The state has no {_names(plan.added)} yet: the edit adds it."


def _on_resuming(plan: Plan) -> Iterator[str]:
    paused, standing = plan.paused, plan.paused.standing
    own = paused.question
    for key, task in standing.failures:
        if any(task is released for released in paused.released):
            yield f"{task.name} failed earlier. It runs again, and may repeat its effects."
        elif not (own and own.crashed and key != own.key and own.task.error == task.error):
            yield f"{task.name or 'A task'} failed earlier and runs again too, with its effects."
    for question in standing.waiting:
        name = question.task.name or "A task"
        if question.may_have_ended:
            yield f"{name} has had an answer, and runs again with it, which may repeat its effects."
        elif not (own and question.task is own.task):
            yield f"{name} is unanswered: it runs again up to its question."
    for stop in standing.stops:
        if stop.key != paused.key:
            yield f"Resuming also passes another subgraph's breakpoint, at {_names(stop.before)}."
    stopped = {paused.key} if own is None else set()
    stopped.update(stop.key for stop in standing.stops)
    for key, task in standing.busy:
        if key not in stopped:
            yield f"{task.name or 'A task'} has not finished, and runs too."


def _on_rejecting(plan: Plan) -> Iterator[str]:
    paused = plan.paused
    yield f"The whole run ends, and {_names(paused.history.next_nodes(paused.key))} does not run."
    if paused.standing.questions or any(s.key != paused.key for s in paused.standing.stops):
        yield "The thread's other questions and breakpoints are dropped with it."


def _names(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))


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
            added.append(given_message(reply, run_id))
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
