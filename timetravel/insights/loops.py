"""Telling a loop that gets nowhere from one that is doing its job."""

from dataclasses import dataclass
from typing import Any

from timetravel.archive.history import ArchivedHistory
from timetravel.archive.steps import Step, Steps
from timetravel.formats import channels
from timetravel.formats.decoding import decode
from timetravel.formats.messages import as_message, is_conversation
from timetravel.formats.rows import Key

REPEATS = 3
_LONGEST_CYCLE = 6
_MAX_CANDIDATES = 20


@dataclass(frozen=True, slots=True)
class Loop:
    nodes: list[str]
    rounds: int
    last: Key


def stuck_loops(history: ArchivedHistory, steps: Steps) -> list[Loop]:
    """Cycles whose last rounds wrote the same things. Only the newest cycles are examined."""
    cycles = _cycles(steps)[-_MAX_CANDIDATES:]
    examined = [run[-(REPEATS + 1) * length :] for run, length in cycles]
    history.preload_writes([step.parent for run in examined for step in run])
    loops = []
    for (run, length), tail in zip(cycles, examined, strict=True):
        # The last round may be the one that finally broke out.
        windows = (tail[-REPEATS * length :], tail[: REPEATS * length])
        if any(_repeats(history, window, length) for window in windows):
            nodes = [node for step in run[:length] for node in step.summary["nodes"]]
            loops.append(Loop(nodes, len(run) // length, run[-1].key))
    return loops


def _cycles(steps: Steps) -> list[tuple[list[Step], int]]:
    """Each stretch of steps that goes round the same nodes, with the length of one round."""
    chains: dict[Key, list[Step]] = {}
    for step in steps.values():
        if step.origin == "loop" and step.summary.get("nodes"):
            chain = chains.pop(step.parent, [])
            chain.append(step)
            chains[step.key] = chain
    found = []
    for chain in chains.values():
        names, taken = [step.summary["nodes"] for step in chain], set[int]()
        for length in range(1, min(_LONGEST_CYCLE, len(chain) // REPEATS) + 1):
            start = 0
            for end in range(length, len(chain) + 1):
                if end == len(chain) or names[end] != names[end - length]:
                    if end - start >= REPEATS * length and not taken.issuperset(range(start, end)):
                        found.append((chain[start:end], length))
                        taken.update(range(start, end))
                    start = end - length + 1
    return sorted(found, key=lambda cycle: cycle[0][-1].checkpoint_id)


def _repeats(history: ArchivedHistory, window: list[Step], length: int) -> bool:
    """A counter that moves is progress, unless the same messages are being repeated beside it."""
    outputs, counted, talked = [], False, False
    for step in window:
        writes = [w for w in history.writes(step.parent) if w.channel not in channels.OWN_WRITES]
        writes.sort(key=lambda write: write.order)
        values = [(w.channel, decode(w.value)) for w in writes if channels.is_state(w.channel)]
        changed = step.summary.get("changed", ())
        counted |= any(type(value) in (int, float) and name in changed for name, value in values)
        talked |= any(as_message(value) or is_conversation(value) for _, value in values)
        if not writes or any(type(value) is float and name in changed for name, value in values):
            return False
        outputs.append(
            [(name, _essence(value)) for name, value in values if type(value) is not int]
        )
    return outputs[length:] == outputs[:-length] and (talked or not counted)


def _essence(value: Any) -> Any:
    """A message less its IDs and usage, which differ even when it says the same."""
    if isinstance(value, list):
        return list(map(_essence, value))
    if message := as_message(value):
        calls = [(c.get("name"), c.get("args")) for c in message.tool_calls if isinstance(c, dict)]
        return message.role, message.content if not calls else None, calls
    return value
