"""What an experiment keeps from one run to the next, beside its checkpoints."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from langgraph.checkpoint.serde.base import SerializerProtocol

from timetravel.formats.rows import Encoded

from .forks import Verdict
from .shielding import Put


@dataclass(slots=True)
class Memory:
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    results: dict[str, tuple[str, bytes]] = field(default_factory=dict)  # of tools that really ran
    used: dict[str, int | str] = field(default_factory=dict)  # the recording that each call took
    passed: list[str] = field(default_factory=list)
    # A task that is held after its question was answered loses the answer, so it is given again.
    answers: dict[str, Any] = field(default_factory=dict)
    store: list[Put] = field(default_factory=list)

    @classmethod
    def load(cls, stored: Encoded | None, serde: SerializerProtocol) -> Self:
        if stored is None:
            return cls()
        verdicts, results, used, passed, answers, store = serde.loads_typed(stored)
        return cls(
            {key: Verdict(*verdict) for key, verdict in verdicts.items()},
            {key: (codec, data) for key, (codec, data) in results.items()},
            used,
            passed,
            answers,
            [Put(at, tuple(ns), key, serde.loads_typed(tuple(v))) for at, ns, key, v in store],
        )

    def for_fork(self, checkpoint_id: str) -> "Memory":
        """A fork sees the store as it was at its start, and inherits no confirmation."""
        return Memory(store=[put for put in self.store if put.stamp < checkpoint_id])

    def dump(self, serde: SerializerProtocol) -> Encoded:
        verdicts = {key: [v.action, v.value] for key, v in self.verdicts.items()}
        store = []
        for *place, value in list(self.store):
            with suppress(TypeError, ValueError):  # a store in memory takes any object
                store.append([*place, serde.dumps_typed(value)])
        parts = [verdicts, self.results, self.used, self.passed, self.answers, store]
        return Encoded(*serde.dumps_typed(parts))
