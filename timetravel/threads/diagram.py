"""The graph behind a step: its nodes and edges, and the path that led to that step."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from timetravel.archive.graph_match import Catalog, level_of
from timetravel.archive.history import ArchivedHistory, Step, Steps
from timetravel.formats import channels
from timetravel.formats.channels import graph_path
from timetravel.formats.decoder import decode
from timetravel.formats.rows import Key
from timetravel.formats.tasks import read_send

from .states import ancestry, prefetch, skips_steps

START, END = channels.START, "__end__"
Link = tuple[str, str]
_MAX_FORKS_READ = 20


@dataclass(slots=True)
class Node:
    """A node. `failed` and `asked` are about the work that starts here; `failures` came before."""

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
    """A graph as of one step. `graph` is empty if it is drawn from observed steps alone."""

    key: Key
    graph: str
    path: str
    nodes: list[Node]
    edges: list[Edge]
    enclosing: Key | None
    gaps: bool


def diagram_at(history: ArchivedHistory, key: Key) -> Diagram:
    """The diagram at a step. It has the whole thread's nodes, so it stays put in playback."""
    steps, path = Steps(history.thread), graph_path(key.ns)
    graph = Catalog().match(history.thread).graph
    level = level_of(graph, key.ns) if graph else {}
    declared = {(source, target): dashed for source, target, dashed in level.get("edges", ())}
    spaces = {ns for ns in {step.ns for step in steps.values()} if graph_path(ns) == path}
    own = [step for step in steps.values() if step.ns in spaces]
    line, selected = ancestry(steps, key), steps[key]

    routes = _Routes(history, steps, own, set(declared))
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

    names = [START, *(node for step in own for node in _ran_in(step) + _next_at(step))]
    names += [*level.get("nodes", ()), *(end for e in edges for end in (e.source, e.target))]
    nodes = {name: Node(name) for name in sorted(names, key=lambda name: name == END)}
    _mark(nodes, own, line)
    if END in nodes:
        nodes[END].visits = sum(1 for step in line if END in {end for _, end in routes.into(step)})
    _find_subgraphs(nodes, steps, line)
    enclosing = Key(selected.enclosing_ns, selected.enclosing_id)
    return Diagram(
        key,
        graph.name if graph and level else "",
        path,
        list(nodes.values()),
        edges,
        enclosing if enclosing in steps else None,
        gaps=bool(line[-1].parent_id) or any(skips_steps(steps, step) for step in line),
    )


def _mark(nodes: dict[str, Node], own: list[Step], line: list[Step]) -> None:
    selected = line[0]
    for names_in in (_next_at, _ran_in):
        for step in own:
            for name in names_in(step):
                nodes[name].step = step.key
    for step in reversed(line):
        for name in _ran_in(step):
            nodes[name].visits += 1
            nodes[name].step = step.key
        for name in nodes.keys() & step.summary.get("raised", ()):
            nodes[name].failed = step is selected
            if step is not selected:
                nodes[name].failures += 1
    for name in _ran_in(selected) or ([START] if selected.origin == "input" else []):
        nodes[name].current = True
    for name in _next_at(selected):
        nodes[name].next = True
        nodes[name].asked = name in selected.summary.get("asked", ())


def _find_subgraphs(nodes: dict[str, Node], steps: Steps, line: list[Step]) -> None:
    callers = {step.key for step in line}
    for step in steps.values():
        if step.enclosing_id and (step.enclosing_ns, step.enclosing_id) in callers:
            name = graph_path(step.ns).rpartition("|")[2]
            if name in nodes:
                nodes[name].inside = step.key


class _Routes:
    """Works out the edges along which a thread moved.

    Summaries say what ran and what came next, so writes are read only after parallel nodes.
    `guessed` has the links for which even the writes do not say which of those nodes led on.
    """

    def __init__(
        self, history: ArchivedHistory, steps: Steps, own: list[Step], declared: set[Link]
    ) -> None:
        self._history, self._steps, self._declared = history, steps, declared
        self.guessed: set[Link] = set()
        shape = history.shape(own[0].ns)
        self._plain = shape.edges
        self._joins = {
            (source, join.rpartition(":")[2])
            for join in shape.joins
            for source in join.split(":")[1].split("+")
        }
        # For each step, the latest one up to it in which something ran: an edit runs nothing.
        self._latest: dict[Key, Step] = {}
        forks: dict[object, Step] = {}
        for step in own:
            ran = _ran_in(step) or step.origin == "input"
            if latest := step if ran else self._latest.get(step.parent):
                self._latest[step.key] = latest
            is_parallel = len(set(_ran_in(step))) > 1
            if is_parallel and step.parent in steps and len(forks) < _MAX_FORKS_READ:
                forks.setdefault(_pattern(step), step)
        prefetch(history, [step.parent for step in forks.values()])
        self._written = {pattern: self._read(step.parent) for pattern, step in forks.items()}
        self._known: dict[object, set[Link]] = {}

    def _read(self, key: Key) -> set[Link]:
        links = set()
        for task in self._history.tasks(key):
            for write in task.writes if task.name else ():
                if write.channel == channels.SENDS:
                    links.add((str(task.name), read_send(decode(write.value))[0]))
                elif channels.is_trigger(write.channel):
                    links.add((str(task.name), write.channel.rpartition(":")[2]))
        return links

    def into(self, step: Step) -> set[Link]:
        """The links that led to this step's nodes, and on to the end if the run ended here."""
        if skips_steps(self._steps, step):
            return set()
        links = self._after(step.parent, set(_ran_in(step)) - {START})
        if _ran_in(step) and not step.summary.get("next") and "flaw" not in step.summary:
            ending = {(node, END) for node in _ran_in(step)}
            links |= ending & self._declared or ending
        return links

    def onward(self, step: Step) -> set[Link]:
        return self._after(step.key, _next_at(step))

    def _after(self, key: Key, targets: Iterable[str]) -> set[Link]:
        latest = self._latest.get(key)
        if latest is None or skips_steps(self._steps, latest):
            return set()
        # A node that only an edit scheduled was reached along no edge.
        reached = frozenset(
            node for node in targets if latest.key == key or node in _next_at(latest)
        )
        if (case := (_pattern(latest), reached)) not in self._known:
            self._known[case] = {link for node in reached for link in self._links(latest, node)}
        return set(self._known[case])

    def _links(self, step: Step, target: str) -> set[Link]:
        possible = {(source, target) for source in _ran_in(step) or [START]}
        joined = {link for link in self._joins if link[1] == target}
        joined = joined if joined & possible else set()
        written = self._written.get(_pattern(step), set())
        found = possible & written or possible & (self._declared | self._plain)
        if not (found or joined) and len(possible) > 1:
            self.guessed |= possible
        return found | joined or possible


def _ran_in(step: Step) -> list[str]:
    return [node for node in step.summary.get("nodes", ()) if node != "?"]


def _next_at(step: Step) -> list[str]:
    return [node for node in step.summary.get("next", ()) if node not in ("?", START)]


def _pattern(step: Step) -> object:
    return frozenset(_ran_in(step)), frozenset(_next_at(step))
