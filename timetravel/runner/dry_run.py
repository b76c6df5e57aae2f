"""Working out a decision on a scratch copy. No node runs."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import END
from langgraph.pregel._task_status import read_task_statuses

from timetravel.errors import Invalid
from timetravel.formats.channels import INTERRUPT, NULL_TASK, RESUME, ROOT
from timetravel.formats.review_shapes import Shape, edits_in_answer, read_calls
from timetravel.formats.rows import Key
from timetravel.formats.schemas import brings_nul
from timetravel.formats.tasks import Kind, Task
from timetravel.formats.tool_calls import NUL_ANSWER
from timetravel.formats.values import plain
from timetravel.runner.protocol.jobs import LiveJob, Pause
from timetravel.runner.savers.scratch import fill_scratch, serializer_for

from .checkpoints import (
    Change,
    NewCheckpoint,
    NewWrites,
    ThreadReader,
    address,
    require_answerable,
    require_stored_tasks,
    require_valid_input,
    unvalidated,
)
from .edit import amend, blame, edit_metadata
from .loader import Graph
from .parallel_calls import Ledger, read_ledgers
from .pauses import MOVED, Paused, find_pause
from .tools import require_fitting
from .values import equal, members, merge, require_fitted, shown

# MERGED: A decision's answer, checked against the loaded graph before anything is written.


def checked_answer(scratch: ThreadReader, paused: Paused) -> Any:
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
    """A mirrored thread's rows do not show it, but its application's own saver does."""
    row, saver = paused.history.row(paused.key), graph.checkpointer
    kinds = type(getattr(saver, "wrapped", saver)).__mro__
    return bool(row and row.body.codec == "jsonb") or any(
        kind.__module__.startswith("langgraph.checkpoint.postgres") for kind in kinds
    )


def _restore_arguments(asked: Shape, answer: Any, requests: list[Any]) -> None:
    """Give back the types of arguments that the answer repeats, so that a Decimal stays one."""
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


# Ending a step can release deferred nodes and the successors of finished ones.
MAX_CLEARED_STEPS = 10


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


async def rehearse(graph: Graph, job: LiveJob) -> Plan:
    _require_sense(job)
    return await rehearse_at(graph, serializer_for(graph, job), find_pause(job))


async def rehearse_at(graph: Graph, serde: SerializerProtocol, paused: Paused) -> Plan:
    job = paused.job
    require_later_clock(job)
    scratch = ThreadReader(graph, fill_scratch(job, serde), job.thread_id)
    await require_stored_tasks(scratch, paused)
    require_answerable(scratch, paused)
    plan = Plan(paused, serde, dict(job.heads))
    if paused.question:
        plan.task_id, plan.interrupt_id = (
            paused.question.task.id or "",
            paused.question.interrupt.id or "",
        )
    if job.edits or job.argument_edits:
        await _amend(scratch, plan)
    elif paused.question:
        await _recover(scratch, plan)
        await _repeat_questions(scratch, plan, only_if_lost=True)
    if job.action == "resume":
        for ns, head in plan.heads.items():
            await require_valid_input(scratch, Key(ns, head))
        plan.paused = replace(paused, job=replace(job, answer=checked_answer(scratch, paused)))
        plan.ledgers = await read_ledgers(scratch, paused, plan.heads, plan.renamed)
        await _clear_bare_answer(scratch, plan)
    if job.action == "reject":
        await end_run(scratch, plan)
    else:
        plan.next = sorted(t.name or "?" for t in paused.tasks if t.scheduled and not t.finished)
    values = await scratch.values(Key("", plan.heads[""]))
    plan.state = values.get(ROOT, values)
    return plan


def require_later_clock(job: LiveJob) -> None:
    if str(uuid6()) <= max(job.heads.values()):
        raise Invalid(
            "The thread's head is dated later than this machine's clock, so new checkpoints would "
            "be ignored: correct the clock, or try again later."
        )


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
    """An answer that made its node raise stays stored, and would be used in place of a new one."""
    question = plan.paused.question
    if not question or not question.crashed:
        return
    for task_id, channel, answers in await scratch.writes(plan.key):
        if (task_id, channel) == (plan.task_id, RESUME):
            kept = [(RESUME, answers[: question.number])]
            await _add(NewWrites(plan.key, task_id, _path(question.task), kept), scratch, plan)


async def _repeat_questions(scratch: ThreadReader, plan: Plan, *, only_if_lost: bool) -> None:
    """Each enclosing task repeats its subgraph's questions, and the root's IDs are checked.

    They are lost if an edit was cut short between these rows and its checkpoint.
    """
    history, inner, key = plan.paused.history, plan.paused.key, plan.key
    while (outline := history.outline(inner)) and (outer := outline.enclosing):
        asked = await _open_questions(scratch, key)
        caller = _caller(history.tasks(outer), inner.ns)
        known = {question.id for question in await _open_questions(scratch, outer)}
        if asked and caller and caller.id and not (only_if_lost and plan.interrupt_id in known):
            repeat = NewWrites(outer, caller.id, _path(caller), [(INTERRUPT, asked)])
            await _add(repeat, scratch, plan)
        inner = key = outer


async def _open_questions(scratch: ThreadReader, key: Key) -> list[Any]:
    statuses = read_task_statuses(await scratch.writes(key)).values()
    return list({i.id: i for status in statuses for i in status.pending_interrupts}.values())


def _caller(tasks: Sequence[Task], ns: str) -> Task | None:
    step = next(step for step in reversed(ns.split("|")) if not step.isdigit())
    node, _, task_id = step.partition(":")
    callers = (t for t in tasks if not t.finished and (t.id == task_id or not task_id))
    return next((task for task in callers if task_id or task.name == node), None)


def _path(task: Task) -> str:
    return next((write.task_path for write in task.writes if write.task_path), "")


async def _clear_bare_answer(scratch: ThreadReader, plan: Plan) -> None:
    """An answer that was sent without an ID stays stored, and would answer the next question."""
    root = Key("", plan.heads[""])
    for task_id, channel, value in await scratch.writes(root):
        if (task_id, channel) == (NULL_TASK, RESUME) and value is not None:
            await _add(NewWrites(root, NULL_TASK, "", [(RESUME, None)]), scratch, plan)


async def end_run(scratch: ThreadReader, plan: Plan) -> None:
    graph, config = unvalidated(scratch.root, scratch.saver), address(scratch.thread_id, "")
    for _ in range(MAX_CLEARED_STEPS):
        before = await scratch.saver.aget_tuple(config)
        await graph.aupdate_state(config, None, as_node=END)
        after = await scratch.saver.aget_tuple(config)
        if before is None or after is None:
            raise Invalid(MOVED)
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


# MERGED: What a reviewer should know about a decision before confirming it.


def notes_on(plan: Plan) -> list[str]:
    action = plan.paused.job.action
    acting = {"resume": _on_resuming, "reject": _on_rejecting}.get(action)
    notes = [*(_on_edits(plan) if plan.edited else ()), *(acting(plan) if acting else ())]
    return list(dict.fromkeys(notes))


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
        if own and question.task is own.task:
            continue
        yield f"{question.task.name or 'A task'} is unanswered: it runs again up to its question."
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
