"""The edges along which a thread was seen to move."""

from collections.abc import Iterable

from timetravel.archive.history import ArchivedHistory
from timetravel.archive.steps import Step, Steps
from timetravel.formats import channels
from timetravel.formats.decoding import decode
from timetravel.formats.rows import Key
from timetravel.formats.tasks import read_send

from .reading import prefetch, skips_steps

START, END = channels.START, "__end__"
Link = tuple[str, str]
_MAX_FORKS_READ = 20


def ran_in(step: Step) -> list[str]:
    return [node for node in step.summary.get("nodes", ()) if node != "?"]


def next_at(step: Step) -> list[str]:
    return [node for node in step.summary.get("next", ()) if node not in ("?", START)]


class Routes:
    """Summaries say what ran and what came next. Only after parallel nodes are writes needed.

    `guessed` holds the links for which even the writes do not say which of those nodes led on.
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
            ran = ran_in(step) or step.origin == "input"
            if latest := step if ran else self._latest.get(step.parent):
                self._latest[step.key] = latest
            if len(set(ran_in(step))) > 1 and step.parent in steps and len(forks) < _MAX_FORKS_READ:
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
        links = self._after(step.parent, set(ran_in(step)) - {START})
        if ran_in(step) and not step.summary.get("next") and "flaw" not in step.summary:
            ending = {(node, END) for node in ran_in(step)}
            links |= ending & self._declared or ending
        return links

    def onward(self, step: Step) -> set[Link]:
        return self._after(step.key, next_at(step))

    def _after(self, key: Key, targets: Iterable[str]) -> set[Link]:
        latest = self._latest.get(key)
        if latest is None or skips_steps(self._steps, latest):
            return set()
        # A node that only an edit scheduled was reached along no edge.
        reached = frozenset(
            node for node in targets if latest.key == key or node in next_at(latest)
        )
        if (case := (_pattern(latest), reached)) not in self._known:
            self._known[case] = {link for node in reached for link in self._links(latest, node)}
        return set(self._known[case])

    def _links(self, step: Step, target: str) -> set[Link]:
        possible = {(source, target) for source in ran_in(step) or [START]}
        joined = {link for link in self._joins if link[1] == target}
        joined = joined if joined & possible else set()
        written = self._written.get(_pattern(step), set())
        found = possible & written or possible & (self._declared | self._plain)
        if not (found or joined) and len(possible) > 1:
            self.guessed |= possible
        return found | joined or possible


def _pattern(step: Step) -> object:
    return frozenset(ran_in(step)), frozenset(next_at(step))
