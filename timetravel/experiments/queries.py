"""Finding experiments, and what may be shown of them."""

import hashlib
from collections import defaultdict
from typing import Any

from django.db.models import Q, QuerySet

from timetravel.access.masking import masked
from timetravel.access.permissions import visible
from timetravel.audit.actors import Actor
from timetravel.formats.decoding import decode
from timetravel.formats.values import plain
from timetravel.graphs.forks import Hold
from timetravel.models import Source, Thread
from timetravel.models.experiments import Experiment


def experiments_for(actor: Actor) -> QuerySet[Experiment]:
    """Newest first."""
    related = "thread__source__origin", "origin__source", "root__source", "run"
    found = Experiment.objects.filter(deleted=False).select_related(*related).defer("memory")
    return visible(actor, found.order_by("-pk"), "thread__source")


def experiment_of(thread: Thread) -> Experiment | None:
    """The experiment that a thread is, if it is one."""
    if thread.source.kind != Source.Kind.EXPERIMENTS:
        return None
    return Experiment.objects.filter(thread=thread).select_related("origin", "root", "run").first()


def masked_fork(fork: dict[str, Any], source: Source) -> dict[str, Any]:
    """Each part on its own, since masking rules name fields from the top of the state."""
    shown = {part: masked(value, source) for part, value in fork.items()}
    for part in shown.keys() & {"node_results", "tool_results"}:
        shown[part] = {name: masked(result, source) for name, result in fork[part].items()}
    return shown


def holds_of(experiment: Experiment) -> list[Hold]:
    """The guarded calls that wait for a person. Their arguments are not masked."""
    stored = experiment.stored_holds
    found = plain(decode(stored)) if stored and not experiment.active else []
    return [Hold(**hold) for hold in found] if isinstance(found, list) else []


def experiments_stamp(thread: Thread) -> str:
    """Changes whenever the experiments that a thread's page shows would."""
    shown = Experiment.objects.filter(Q(root=thread) | Q(origin=thread) | Q(thread=thread))
    runs = shown.order_by("pk").values_list("deleted", "run", "run__status", "run__started_at")
    return hashlib.sha256(str(list(runs)).encode()).hexdigest()[:8]


def forks_under(thread: Thread) -> dict[int, list[Experiment]]:
    """Every experiment of the thread's real one, oldest first, by the key of its origin."""
    own = experiment_of(thread)
    family = Experiment.objects.filter(root=own.real_thread if own else thread, deleted=False)
    found = defaultdict(list)
    for experiment in family.select_related("run").defer("memory", "holds").order_by("pk"):
        found[experiment.origin_id].append(experiment)
    return found
