"""The graph behind a step, with the path that led there, and its layered drawing.

For the drawing, cycles are broken by turning their closing edges round. Nodes go into rows, an edge
that spans rows gets a slot in each, rows are ordered to cross less, and `_place` spaces them out.
"""

from bisect import bisect, insort
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean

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
_HEIGHT, _PITCH, _MARGIN = 34, 66, 14
_GAP, _LOOP, _ARROW = 22, 26, 7
_SWEEPS, _PLACING_SWEEPS, _ROUNDS = 8, 8, 120
LayoutEdge = tuple[str, str]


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
    graph = Catalog().described(history.thread).graph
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


@dataclass(eq=False, slots=True)
class Slot:
    """A node, or with no width the place where an edge passes a row. `x` is its centre."""

    row: int
    width: int = 0
    spare: int = 0
    x: float = 0
    above: list["Slot"] = field(default_factory=list)
    below: list["Slot"] = field(default_factory=list)

    @property
    def top(self) -> int:
        return _MARGIN + self.row * _PITCH


_Gaps = dict[Slot, dict[Slot, float]]


@dataclass(frozen=True, slots=True)
class Drawing:
    """Where each node goes, and each edge's SVG path data."""

    width: int
    height: int
    slots: dict[str, Slot]
    paths: dict[LayoutEdge, str]


def draw(widths: dict[str, int], links: list[LayoutEdge], last: str = "") -> Drawing:
    """Lay a graph out, with its first node at the top and `last` at the bottom."""
    ranks = _rank(list(widths), links, last)
    slots = {
        name: Slot(ranks[name], width, _LOOP if (name, name) in links else 0)
        for name, width in widths.items()
    }
    rows: list[list[Slot]] = [[] for _ in range(max(ranks.values()) + 1)]
    for slot in slots.values():
        rows[slot.row].append(slot)
    chains = {link: _chain(slots[link[0]], slots[link[1]], rows) for link in links}
    _order(rows)
    width = _place(rows)
    for (source, _), chain in chains.items():
        if slots[source] is not chain[0] and len(chain) > 2:
            _use_side(chain[0], chain[0].below, chain[1], rows)
            _use_side(chain[-1], chain[-1].above, chain[-2], rows)
    paths = {link: _path(slots[link[0]], chain) for link, chain in chains.items()}
    return Drawing(width, (len(rows) - 1) * _PITCH + _HEIGHT + 2 * _MARGIN, slots, paths)


def _rank(names: list[str], links: list[LayoutEdge], last: str) -> dict[str, int]:
    targets = defaultdict(list)
    for source, target in links:
        targets[source].append(target)
    finished: list[str] = []
    entered = set()

    def visit(name: str) -> None:
        if name not in entered:
            entered.add(name)
            for target in sorted(targets[name], key=names.index):
                visit(target)
            finished.append(name)

    for name in names:
        visit(name)
    # In reverse order of finishing, only the edges that close a cycle point backwards.
    order = {name: index for index, name in enumerate(reversed(finished))}
    ranks = dict.fromkeys(names, 1) | {names[0]: 0}
    forward = [sorted(link, key=order.__getitem__) for link in links if link[0] != link[1]]
    for upper, lower in sorted(forward, key=lambda pair: order[pair[0]]):
        ranks[lower] = max(ranks[lower], ranks[upper] + 1)
    if last in ranks and not targets[last]:
        ranks[last] = 1 + max(rank for name, rank in ranks.items() if name != last)
    return ranks


def _chain(source: Slot, target: Slot, rows: list[list[Slot]]) -> list[Slot]:
    """An edge's slots from top to bottom."""
    if source is target:
        return [source]
    upper, lower = sorted((source, target), key=lambda slot: slot.row)
    passing = [Slot(row) for row in range(upper.row + 1, lower.row)]
    for slot in passing:
        rows[slot.row].append(slot)
    for one, other in pairwise(chain := [upper, *passing, lower]):
        one.below.append(other)
        other.above.append(one)
    return chain


def _order(rows: list[list[Slot]]) -> None:
    def number(row: list[Slot]) -> None:
        for index, slot in enumerate(row):
            slot.x = index - len(row) / 2

    def crossings(row: list[Slot]) -> int:
        ends: list[float] = []
        count = 0
        for _, end in sorted((slot.x, other.x) for slot in row for other in slot.below):
            count += len(ends) - bisect(ends, end)
            insort(ends, end)
        return count

    for row in rows:
        number(row)
    tried = []
    for sweep in range(_SWEEPS):
        for row in reversed(rows) if sweep % 2 else rows:
            pull = {slot: _mean(slot, slot.below if sweep % 2 else slot.above) for slot in row}
            row.sort(key=pull.__getitem__)
            number(row)
        tried.append((sum(map(crossings, rows)), [list(row) for row in rows]))
    rows[:] = min(tried, key=lambda ordering: ordering[0])[1]


def _mean(slot: Slot, neighbours: list[Slot]) -> float:
    return fmean(other.x for other in neighbours) if neighbours else slot.x


def _place(rows: list[list[Slot]]) -> int:
    """Sets each slot's `x`, and returns the width of the whole."""
    tops = _columns(rows)
    x = dict.fromkeys(tops.values(), 0.0)
    lefts: _Gaps = {top: {} for top in x}
    rights: _Gaps = {top: {} for top in x}
    for one, other in (pair for row in rows for pair in pairwise(row)):
        left, right = tops[one], tops[other]
        gap = max(lefts[right].get(left, 0), (one.width + other.width) / 2 + one.spare + _GAP)
        lefts[right][left] = rights[left][right] = gap
    near: dict[Slot, list[Slot]] = {top: [] for top in x}
    for slot, top in tops.items():
        near[top] += [tops[other] for other in slot.above + slot.below if tops[other] is not top]
    pulls = {top: [other for other in near[top] if top.width and other.width] for top in x}
    order = list(TopologicalSorter(lefts).static_order())

    # Linked nodes pull on each other. Pushing overlaps apart both ways keeps the result centred.
    rate = 1 / (1 + max(map(len, pulls.values())))
    for _ in range(_ROUNDS):
        low = {top: x[top] + rate * sum(x[other] - x[top] for other in pulls[top]) for top in x}
        high = dict(low)
        for top in order:
            high[top] = max([high[top], *(high[other] + gap for other, gap in lefts[top].items())])
        for top in reversed(order):
            low[top] = min([low[top], *(low[other] - gap for other, gap in rights[top].items())])
        x = {top: (low[top] + high[top]) / 2 for top in x}
    # Then each run takes up what slack it has, without pushing.
    for top in [*x] * _PLACING_SWEEPS:
        wish = fmean(x[other] for other in pulls[top] or near[top] or [top])
        wish = max([wish, *(x[other] + gap for other, gap in lefts[top].items())])
        x[top] = min([wish, *(x[other] - gap for other, gap in rights[top].items())])

    edge = min(x[top] - slot.width / 2 for slot, top in tops.items()) - _MARGIN
    for slot, top in tops.items():
        slot.x = round(x[top] - edge)
    return round(max(slot.x + slot.width / 2 + slot.spare for slot in tops)) + _MARGIN


def _columns(rows: list[list[Slot]]) -> dict[Slot, Slot]:
    """For each slot, the top of the straight run that it is in. Runs never cross."""
    tops = {slot: slot for row in rows for slot in row}
    positions = {slot: index for row in rows for index, slot in enumerate(row)}
    for row in rows:
        reached = -1
        for slot in row:
            below = _peers(slot, slot.below)
            is_straight = len(below) == 1 and _peers(below[0], below[0].above) == [slot]
            if is_straight and positions[below[0]] > reached:
                tops[below[0]], reached = tops[slot], positions[below[0]]
    return tops


def _peers(slot: Slot, side: list[Slot]) -> list[Slot]:
    """The neighbours that a slot lines up with: nodes for a node, and itself for an edge."""
    return list(dict.fromkeys(other for other in side if bool(other.width) == bool(slot.width)))


def _use_side(node: Slot, ports: list[Slot], passing: Slot, rows: list[list[Slot]]) -> None:
    """Make an edge that leads back up meet a node at its side, if nothing is in the way."""
    outermost = rows[node.row][-1 if passing.x > node.x else 0]
    is_clear = abs(passing.x - node.x) > node.width / 2 + 2 * _ARROW
    if node is outermost and not node.spare and is_clear:
        ports.remove(passing)


def _end(slot: Slot, other: Slot, upward: bool, inset: int) -> tuple[int, int, bool]:
    """Where the edge to `other` meets a slot, and whether that is at its side."""
    down = other.row > slot.row
    ports = slot.below if down else slot.above
    if other not in ports:
        reach = (slot.width / 2 + inset) * (1 if other.x > slot.x else -1)
        return round(slot.x + reach), slot.top + _HEIGHT // 2, True
    # Edges meet a node side by side, in the order of where they come from.
    index = sorted(ports, key=lambda near: near.x).index(other)
    if upward and ports.count(other) > 1:
        index += 1
    x = slot.x + (index - (len(ports) - 1) / 2) * min(18, slot.width * 0.7 / len(ports))
    return round(x), slot.top + _HEIGHT + inset if down else slot.top - inset, False


def _path(source: Slot, chain: list[Slot]) -> str:
    if len(chain) == 1:
        x, y = round(source.x + source.width / 2), source.top + _HEIGHT // 2
        return f"M{x} {y - 5}C{x + 32} {y - 14} {x + 32} {y + 18} {x + _ARROW} {y + 9}"
    upward, data = source is not chain[0], ""
    for one, other in pairwise(reversed(chain) if upward else chain):
        x, y, leaves_side = _end(one, other, upward, 0)
        to_x, to_y, meets_side = _end(other, one, upward, _ARROW if other.width else 0)
        middle = (y + to_y) // 2
        first = f"{to_x} {y}" if leaves_side else f"{x} {middle}"
        second = f"{x} {to_y}" if meets_side else f"{to_x} {middle}"
        data += f"{'L' if data else 'M'}{x} {y}C{first} {second} {to_x} {to_y}"
    return data
