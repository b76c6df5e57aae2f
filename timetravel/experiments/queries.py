"""Finding experiments, and describing one: what it changes, waits for and may reach."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from django.db.models import Q, QuerySet

from timetravel import conf
from timetravel.accounts.masking import masked
from timetravel.accounts.permissions import visible
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.events import Actor
from timetravel.formats import channels
from timetravel.formats.decoder import decode
from timetravel.formats.status import Question
from timetravel.formats.values import plain
from timetravel.models import Checkpoint, Experiment, Graph, Source, Thread
from timetravel.runner.protocol.forks import BlockedCall, Fork, names_node
from timetravel.runs.graphs.setup import GraphSetup


def experiments_for(actor: Actor) -> QuerySet[Experiment]:
    """The experiments that the actor may see, newest first."""
    found = Experiment.objects.listed().with_threads().order_by("-pk")
    return visible(actor, found, "thread__source")


def experiment_of(thread: Thread) -> Experiment | None:
    """The experiment that a thread is, if it is one."""
    if not thread.source.capabilities.for_experiments:
        return None
    return Experiment.objects.filter(thread=thread).select_related("origin", "root", "run").first()


def real_thread_of(thread: Thread) -> Thread:
    """The thread itself or, if it is an experiment's, the real one that it comes from."""
    return own.real_thread if (own := experiment_of(thread)) else thread


def masked_fork(fork: dict[str, Any], source: Source) -> dict[str, Any]:
    """A stored fork, masked part by part, since rules name fields from the top of the state."""
    shown = {part: masked(value, source) for part, value in fork.items()}
    for part in shown.keys() & {"node_results", "tool_results"}:
        shown[part] = {name: masked(result, source) for name, result in fork[part].items()}
    return shown


def blocked_calls_of(experiment: Experiment) -> list[BlockedCall]:
    """The guarded calls that wait for a person. Their arguments are not masked."""
    stored = experiment.stored_blocked_calls
    found = plain(decode(stored)) if stored and not experiment.active else []
    return [BlockedCall(**call) for call in found] if isinstance(found, list) else []


def classified_since(experiment: Experiment, blocked: Iterable[BlockedCall]) -> dict[str, str]:
    """The nodes that were classified after they were blocked, by path, with their class."""
    guards = GraphSetup.named(experiment.graph).guards()
    now = {c.name: guards.class_of(c.name) for c in blocked if c.reason == "unclassified"}
    return {path: standing for path, standing in now.items() if standing != "unclassified"}


def questions_of(experiment: Experiment) -> dict[str, Question]:
    """The questions that it waits on, by interrupt ID. None is asked while a call is blocked."""
    if not experiment.resumable or experiment.ending == "held":
        return {}
    waiting = ArchivedHistory(experiment.thread).standing.waiting
    return {question.interrupt.id: question for question in waiting if question.interrupt.id}


def experiments_stamp(thread: Thread) -> str:
    """A digest of the experiments on a thread's page, by which a poll tells that they changed."""
    shown = Experiment.objects.filter(Q(root=thread) | Q(origin=thread) | Q(thread=thread))
    runs = shown.order_by("pk").values_list("deleted", "run", "run__status", "run__started_at")
    return hashlib.sha256(str(list(runs)).encode()).hexdigest()[:8]


def forks_under(thread: Thread) -> dict[int, list[Experiment]]:
    """Every experiment of the thread's real one, oldest first, by the key of its origin."""
    family = Experiment.objects.listed().filter(root=real_thread_of(thread))
    found = defaultdict(list)
    for experiment in family.select_related("run").defer("memory", "holds").order_by("pk"):
        found[experiment.origin_id].append(experiment)
    return found


def starting_words(point: Checkpoint, after: str = "") -> str:
    """Where a fork or a case starts. LangGraph numbers a thread's first input as step -1."""
    if point.step is not None and point.step < 0:
        return "from the start of a subgraph" if point.ns else "from the start"
    step = "?" if point.step is None else point.step
    return f"from step {step}, after {after}" if after else f"from step {step}"


def summary_of(data: dict[str, Any], otherwise: str = "unchanged") -> str:
    """What a stored fork changes, in a few words. It has only names, so it needs no masking."""
    fork = Fork(**data)
    parts = {
        "sets": fork.edits,
        "adds to": fork.updates,
        "removes": fork.unset,
        "as if from": [fork.as_node] if fork.as_node else [],
        "goes to": fork.goto,
        "restarts with": [] if fork.input is None else ["new input"],
        "changes": [*fork.context, *fork.configurable],
        "breaks": fork.faults,
        "gives a result to": [*fork.node_results, *fork.tool_results],
    }
    said = [f"{verb} {', '.join(names)}" for verb, names in parts.items() if names]
    return "; ".join(said) or otherwise


@dataclass(frozen=True, slots=True)
class Reach:
    """What a run may reach by the declared edges. A node is its path and its `NodeClass`."""

    next: list[tuple[str, str]]
    later: list[tuple[str, str]]
    guarded_tools: list[str]
    safe_tools: list[str]
    graph: str
    unclassified: list[str]  # those of `next` and `later`, and what their code starts


def reach_of(graph: Graph, upcoming: list[str]) -> Reach:
    setup = GraphSetup(graph)
    guards, levels = setup.guards(), graph.info.get("levels", {})
    reached, waiting = dict.fromkeys(upcoming), list(upcoming)
    while waiting:
        path = waiting.pop(0)
        outer, _, node = path.rpartition("|")
        edges = levels.get(outer, {}).get("edges", ())
        found = [f"{outer}|{to}".removeprefix("|") for source, to, _ in edges if source == node]
        if path in levels:
            found.append(f"{path}|{channels.START}")
        if outer:
            found.append(outer)
        for following in found:
            if following not in reached:
                reached[following] = None
                waiting.append(following)
    real = [path for path in reached if not path.rpartition("|")[2].startswith("__")]
    tools = sorted(graph.info.get("tools", {}))
    classes = {path: node.standing for path, node in setup.nodes.items()}
    within = tuple(f"{path}|" for path in reached)
    return Reach(
        graph=graph.name,
        unclassified=[p for p in setup.unclassified if p in reached or p.startswith(within)],
        next=[(path, classes.get(path, "")) for path in dict.fromkeys(upcoming)],
        later=[(path, classes.get(path, "")) for path in real if path not in upcoming],
        guarded_tools=[name for name in tools if not guards.trusts_tool(name)],
        safe_tools=[name for name in tools if guards.trusts_tool(name)],
    )


def paths_in(graph: Graph) -> list[str]:
    """Every node of the graph and its subgraphs."""
    levels = graph.info.get("levels", {})
    return [f"{at}|{node}".removeprefix("|") for at in levels for node in levels[at]["nodes"]]


def idle_guards(graphs: list[Graph]) -> list[str]:
    """The configured guards that match no node. A misspelt one would let a refund go out again."""
    paths = [path for graph in graphs for path in [*paths_in(graph), *GraphSetup(graph).nodes]]
    configured = conf.current().experiments.guarded_nodes
    return [name for name in configured if not any(names_node([name], path) for path in paths)]
