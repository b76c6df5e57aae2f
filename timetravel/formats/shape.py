"""What a thread's checkpoints reveal about the graph that wrote them."""

from dataclasses import dataclass, field
from typing import Any

from . import channels
from .outline import Outline


@dataclass(slots=True)
class Shape:
    """One graph or subgraph. It is learnt per thread, since a store may hold several graphs."""

    nodes: set[str] = field(default_factory=set)
    fields: set[str] = field(default_factory=set)
    joins: set[str] = field(default_factory=set)
    # Plain edges, which before format 3 show only once their target has run.
    edges: set[tuple[str, str]] = field(default_factory=set)
    entrypoints: set[str] = field(default_factory=set)
    legacy: bool = False

    def learn(self, outline: Outline) -> None:
        self.legacy |= 0 < outline.version < 3
        # @task calls and error handlers are listed there too, but nothing triggers them.
        self.nodes.update(node for node, triggers in outline.seen.items() if triggers)
        self.fields.update(outline.deltas, outline.fields.keys() & outline.versions.keys())
        for name in outline.versions:
            if channels.is_trigger(name):
                self.nodes.add(name.rpartition(":")[2])
            if name.startswith("join:"):
                self.joins.add(name)
                self.nodes.update(name.split(":")[1].split("+"))
        for node, triggers in outline.seen.items():
            if channels.START in triggers and node != channels.START:
                self.entrypoints.add(node)
            if outline.version < 3:
                self.edges.update((name, node) for name in triggers if channels.is_state(name))
        self.nodes -= {channels.START, "__end__"}

    @property
    def bearing(self) -> tuple[int, ...]:
        """Changes when what was learnt could alter the reading of earlier checkpoints."""
        guessed = len(self.nodes) if self.legacy else 0
        return len(self.joins), len(self.edges), len(self.entrypoints), guessed

    def dump(self) -> dict[str, Any]:
        names = ("nodes", "fields", "joins", "edges", "entrypoints")
        found = {name: sorted(getattr(self, name)) for name in names} | {"legacy": self.legacy}
        return {name: value for name, value in found.items() if value}

    @classmethod
    def load(cls, data: dict[str, Any]) -> "Shape":
        return cls(
            nodes=set(data.get("nodes", ())),
            fields=set(data.get("fields", ())),
            joins=set(data.get("joins", ())),
            edges={(source, target) for source, target in data.get("edges", ())},
            entrypoints=set(data.get("entrypoints", ())),
            legacy=bool(data.get("legacy")),
        )
