"""Checking the live store: that it is as reviewed, and afterwards that the decision took."""

from collections import Counter
from typing import Any

from timetravel.errors import Conflict
from timetravel.formats.channels import CLAIM, CONTROL_WRITES, INTERRUPT, RESUME
from timetravel.formats.interrupts import read_interrupts
from timetravel.formats.rows import Encoded, Key
from timetravel.formats.task_ids import task_ns

from .changes import address
from .forms import shown
from .gating import GatedSaver
from .pauses import MOVED
from .reading import Reader
from .rehearsing import Plan


async def require_unchanged(live: Reader, plan: Plan) -> None:
    """Every write counts: an edit made from stale rows would lose a sibling's finished work."""
    paused, load = plan.paused, plan.serde.loads_typed
    for ns, checkpoint_id in paused.job.heads.items():
        key = Key(ns, checkpoint_id)
        saved = await live.saver.aget_tuple(address(live.thread_id, ns))
        if saved is None and not ns:
            raise Conflict("The thread is not in the store: check the source's address and schema.")
        if saved is None or saved.checkpoint["id"] != checkpoint_id:
            raise Conflict(MOVED)
        reviewed = Counter(
            _mark(plan, row.task_id, row.channel, load(row.value))
            for row in paused.history.writes(key)
            if row.channel != CLAIM
        )
        stored = [write for write in saved.pending_writes or () if write[1] != CLAIM]
        if reviewed != Counter(_mark(plan, *write) for write in stored):
            raise Conflict(MOVED)
    # A subgraph that has started leaves no write at its caller.
    for task in () if paused.question or plan.abandons else await live.tasks(paused.key):
        inner = f"{task_ns(paused.key.ns, task.name)}:{task.id}"
        known = any(other.id == task.id and other.finished for other in paused.tasks)
        if not known and inner not in paused.job.heads and await live.head(inner):
            raise Conflict(MOVED)


def _mark(plan: Plan, task_id: str, channel: str, value: Any) -> tuple[str, str, str]:
    """Only control rows are ever replaced, so only their values need comparing."""
    if channel == INTERRUPT:
        asked = read_interrupts(Encoded(*plan.serde.dumps_typed(value)))
        return task_id, channel, repr([(question.id, question.digest) for question in asked])
    return task_id, channel, repr(shown(value)) if channel in CONTROL_WRITES else ""


async def require_heads(live: Reader, plan: Plan) -> None:
    """An edit or a rejection that is not the head has no effect."""
    for ns, checkpoint_id in plan.heads.items():
        if await live.head(ns) != Key(ns, checkpoint_id):
            raise Conflict("The application moved the thread first, so the decision had no effect.")


def require_order(saver: GatedSaver) -> None:
    if any(key.checkpoint_id <= parent for key, parent in saver.parents.items()):
        raise Conflict(
            "A new checkpoint sorts before its parent, so the thread still looks paused. Do not "
            "decide again: correct this machine's clock, and check what the run did."
        )


def confirm_resumed(saver: GatedSaver, plan: Plan, amended: int) -> list[str]:
    """LangGraph returns normally from a resume that did nothing. The result is warnings."""
    question = plan.paused.question
    if question is None:
        if len(saver.parents) > amended or any(key == plan.key for key, _ in saver.written):
            return []
        raise Conflict("The run did not pass the breakpoint, and no node ran.")
    task = (plan.key, plan.task_id)
    written = saver.written.get(task, set())
    if RESUME in written and saver.answers.get(task, 0) > question.number:
        return [warning for ledger in plan.ledgers.values() for warning in ledger.warnings]
    if written - CONTROL_WRITES:
        return [_unasked(plan)]
    raise Conflict("The answer was not consumed: reload the thread to see what it is waiting for.")


def _unasked(plan: Plan) -> str:
    return (
        f"{plan.paused.job.pause.node} finished without asking the question again, so the answer "
        "may not have been used."
    )


async def foreign_branches(live: Reader, saver: GatedSaver, plan: Plan) -> list[str]:
    """The thread's lock does not bind the application, which may have resumed it too."""
    if saver.watch.twice:
        return []  # the run says more than this
    warnings = []
    for ns, head in plan.paused.job.heads.items():
        ours = {key.checkpoint_id for key in saver.parents if key.ns == ns}
        newest = live.saver.alist(address(live.thread_id, ns), limit=len(ours) + 1)
        ids = [saved.checkpoint["id"] async for saved in newest]
        if foreign := [found for found in ids if found > head and found not in ours]:
            warnings.append(
                f"Something else wrote checkpoint {foreign[0]} to this thread during the run. If "
                "it resumed the same pause, nodes ran twice: check their effects."
            )
    return warnings
