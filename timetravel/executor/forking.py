"""Turning an experiment into a job for the child, from what the archive holds."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from timetravel.archive.branches import rows_for, turn_metadata
from timetravel.archive.catalog import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.recordings import recordings_from
from timetravel.errors import Conflict
from timetravel.formats.rows import Encoded, Key
from timetravel.graphs.forks import Fork, ForkJob, Guards, Verdict
from timetravel.models import Run, Thread
from timetravel.models.experiments import Experiment

from .graph_setup import GraphSetup


def ancestors_of(thread: Thread, key: Key) -> Iterator[tuple[Thread, Key]]:
    """The place itself, then where its experiment was forked from, and so on to the real thread."""
    yield thread, key
    while (
        found := Experiment.objects.filter(thread=thread).select_related("origin__source").first()
    ):
        thread = found.origin
        yield thread, found.key


def guards_with_recordings(graph: str, thread: Thread, key: Key) -> Guards:
    """A node that is guarded in the graph that wrote the thread stays so in other versions."""
    setup = GraphSetup.named(graph)
    guards = setup.guards()
    for earlier, start in ancestors_of(thread, key):
        if wrote := Catalog().match(earlier).graph:
            guards.nodes.extend(sorted({*wrote.info.get("guarded_nodes", ())} - {*guards.nodes}))
            for path, answer in GraphSetup(wrote).node_answers.items():
                if answer == "guarded":
                    guards.answers.setdefault(path, answer)
        history, wanted = ArchivedHistory(earlier), partial(setup.may_hold, guards)
        guards.recordings.extend(recordings_from(history, start, wanted, setup.nodes))
    return guards


def fork_job(thread: Thread, start: Key | None, **options: Any) -> ForkJob:
    """A job with the thread's rows, its metadata and its source's breakpoints."""
    history, source = ArchivedHistory(thread), thread.source.origin or thread.source
    place = start or thread.head
    if place is None or history.stored(place) is None:
        raise Conflict("The checkpoint is no longer in the archive.")
    checkpoints, writes = rows_for(history, start)
    return ForkJob(
        start=start,
        checkpoints=checkpoints,
        writes=writes,
        metadata=turn_metadata(history, place),
        interrupt_before=source.interrupt_before,
        interrupt_after=source.interrupt_after,
        **options,
    )


def preview_job(run: Run) -> ForkJob:
    key = Key(*run.request["place"])
    *_, (real, _) = ancestors_of(run.thread, key)
    return fork_job(
        run.thread,
        key,
        thread_id="experiment-preview",
        origin_thread_id=real.thread_id,
        fork=Fork(**run.request["fork"]),
        context_defaults=GraphSetup.named(run.graph).context_defaults,
        run_id=run.pk,
        memory=_memory_of(run.thread),
    )


def _memory_of(thread: Thread) -> Encoded | None:
    found = Experiment.objects.filter(thread=thread).first()
    return found.stored_memory if found else None


def experiment_job(run: Run, experiment: Experiment) -> ForkJob:
    """A run that continues an experiment has `answers` and `verdicts` in its request."""
    continues = "answers" in run.request
    pacing = run.request.get("pacing", {})
    return fork_job(
        run.thread if continues else experiment.origin,
        None if continues else experiment.key,
        thread_id=run.thread.thread_id,
        origin_thread_id=experiment.real_thread.thread_id,
        name=experiment.name,
        run_id=run.pk,
        fork=Fork(**experiment.fork | pacing),
        guards=guards_with_recordings(run.graph, experiment.origin, experiment.key),
        context_defaults=GraphSetup.named(run.graph).context_defaults,
        step_limit=experiment.step_limit,
        memory=experiment.stored_memory if continues else _memory_of(experiment.origin),
        answers=run.request.get("answers", {}),
        verdicts={key: Verdict(**v) for key, v in run.request.get("verdicts", {}).items()},
    )
