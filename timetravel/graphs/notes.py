"""What a reviewer should know about a decision before confirming it."""

from collections.abc import Iterator

from timetravel.formats.tasks import Kind

from .rehearsing import Plan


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
