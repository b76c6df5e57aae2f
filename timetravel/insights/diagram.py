"""The graph behind a step: its nodes and edges, and the path that led to that step."""

from collections import Counter
from dataclasses import dataclass

from timetravel.archive.catalog import Catalog, level_of
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.steps import Step, Steps
from timetravel.formats.channels import graph_path
from timetravel.formats.rows import Key

from .reading import ancestry, skips_steps
from .routes import END, START, Link, Routes, next_at, ran_in


@dataclass(slots=True)
class Node:
    """`failed` and `asked` are about the work that starts from the step; `failures` came before."""

    name: str
    visits: int = 0
    failures: int = 0
    current: bool = False
    next: bool = False
    failed: bool = False
    asked: bool = False
    step: Key | None = None  # its latest on the path, or else its latest on any branch
    inside: Key | None = None  # the latest step of the subgraph that it called


@dataclass(frozen=True, slots=True)
class Edge:
    source: str
    target: str
    declared: bool
    conditional: bool
    guessed: bool
    taken: int
    next: bool


@dataclass(frozen=True, slots=True)
class Diagram:
    """`graph` is empty if it is drawn from the observed steps alone."""

    graph: str
    path: str
    nodes: list[Node]
    edges: list[Edge]
    enclosing: Key | None
    gaps: bool


def diagram_at(history: ArchivedHistory, key: Key) -> Diagram:
    """The nodes and edges are the whole thread's, so the picture holds still during playback."""
    steps, path = Steps(history.thread), graph_path(key.ns)
    graph = Catalog().match(history.thread).graph
    level = level_of(graph, key.ns) if graph else {}
    declared = {(source, target): dashed for source, target, dashed in level.get("edges", ())}
    spaces = {ns for ns in {step.ns for step in steps.values()} if graph_path(ns) == path}
    own = [step for step in steps.values() if step.ns in spaces]
    line, selected = ancestry(steps, key), steps[key]

    routes = Routes(history, steps, own, set(declared))
    seen: set[Link] = set().union(*map(routes.into, own), *map(routes.onward, own))
    taken = Counter(link for step in line for link in routes.into(step))
    ahead = routes.onward(selected)
    edges = [
        Edge(
            source=link[0],
            target=link[1],
            declared=link in declared,
            conditional=declared.get(link, False),
            guessed=link in routes.guessed,
            taken=taken[link],
            next=link in ahead,
        )
        for link in sorted(seen | declared.keys())
    ]

    names = [START, *(node for step in own for node in ran_in(step) + next_at(step))]
    names += [*level.get("nodes", ()), *(end for e in edges for end in (e.source, e.target))]
    nodes = {name: Node(name) for name in sorted(names, key=lambda name: name == END)}
    _mark(nodes, own, line)
    if END in nodes:
        nodes[END].visits = sum(any(end == END for _, end in routes.into(step)) for step in line)
    _find_subgraphs(nodes, steps, line)
    enclosing = Key(selected.enclosing_ns, selected.enclosing_id)
    return Diagram(
        graph.name if graph and level else "",
        path,
        list(nodes.values()),
        edges,
        enclosing if enclosing in steps else None,
        gaps=bool(line[-1].parent_id) or any(skips_steps(steps, step) for step in line),
    )


def _mark(nodes: dict[str, Node], own: list[Step], line: list[Step]) -> None:
    selected = line[0]
    for names_in in (next_at, ran_in):
        for step in own:
            for name in names_in(step):
                nodes[name].step = step.key
    for step in reversed(line):
        for name in ran_in(step):
            nodes[name].visits += 1
            nodes[name].step = step.key
        for name in nodes.keys() & step.summary.get("raised", ()):
            nodes[name].failed = step is selected
            nodes[name].failures += step is not selected
    for name in ran_in(selected) or [START] * (selected.origin == "input"):
        nodes[name].current = True
    for name in next_at(selected):
        nodes[name].next = True
        nodes[name].asked = name in selected.summary.get("asked", ())


def _find_subgraphs(nodes: dict[str, Node], steps: Steps, line: list[Step]) -> None:
    callers = {step.key for step in line}
    for step in steps.values():
        if step.enclosing_id and (step.enclosing_ns, step.enclosing_id) in callers:
            name = graph_path(step.ns).rpartition("|")[2]
            if name in nodes:
                nodes[name].inside = step.key
