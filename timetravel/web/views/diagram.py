"""The Graph tab."""

from dataclasses import dataclass
from typing import Any
from unicodedata import east_asian_width

from django.http import QueryDict

from timetravel.archive.history import ArchivedHistory
from timetravel.formats.wording import counted
from timetravel.insights.diagram import Diagram, Edge, Node, diagram_at
from timetravel.insights.routes import END, START
from timetravel.models import Checkpoint
from timetravel.web.markup import visible

from . import layout
from .links import Links

MAX_NODES, MAX_EDGES = 120, 300
_MAX_LABEL = 28
_ENDS = {START: "Start", END: "End"}
_LOOKS = ("idle", "next", "taken")  # of edges, from back to front
_CHARACTER, _PADDING = 7.6, 26


@dataclass(slots=True)
class Box:
    """A node as it is drawn and listed."""

    node: Node
    url: str
    inside_url: str
    exits: list[str]
    x: int = 0
    y: int = 0

    @property
    def name(self) -> str:
        return _name(self.node.name)

    @property
    def label(self) -> str:
        return self.name if len(self.name) <= _MAX_LABEL else self.name[: _MAX_LABEL - 1] + "…"

    @property
    def width(self) -> int:
        cells = sum(1 + (east_asian_width(letter) in "WF") for letter in self.label)
        return round((cells * _CHARACTER + _PADDING) / 2) * 2

    @property
    def left(self) -> int:
        return -self.width // 2

    @property
    def terminal(self) -> bool:
        return self.node.name in _ENDS

    @property
    def look(self) -> str:
        node = self.node
        looks = {"visited": node.visits, "current": node.current, "next": node.next}
        looks |= {"asked": node.asked, "failed": node.failed}
        return " ".join(f"is-{name}" for name, applies in looks.items() if applies)

    @property
    def sign(self) -> str:
        """So that colour is never the only signal."""
        return "✕" if self.node.failed or self.node.failures else "?" * self.node.asked

    @property
    def story(self) -> str:
        node, verb = self.node, "reached" if self.terminal else "ran"
        times = "once" if node.visits == 1 else counted(node.visits, "time")
        parts = {
            f"{verb} {times}": node.visits,
            "not reached": not (node.visits or node.next or node.current),
            "this step": node.current,
            "runs next": node.next,
            "raised an error": node.failed,
            "asked a question": node.asked,
            "raised an error earlier": node.failures,
        }
        return ", ".join(text for text, applies in parts.items() if applies)


def _name(node: str) -> str:
    return _ENDS.get(node) or visible(node)


def _exit(edge: Edge) -> str:
    notes = {"conditional": edge.conditional, "inferred": edge.guessed, "taken": edge.taken}
    said = ", ".join(note for note, applies in notes.items() if applies)
    return _name(edge.target) + (f" ({said})" if said else "")


def panel(history: ArchivedHistory, selected: Checkpoint, query: QueryDict) -> dict[str, Any]:
    diagram, links = diagram_at(history, selected.key), Links(query, "diagram")
    boxes = [
        Box(
            node,
            links.to(node.step) if node.step else "",
            links.to(node.inside) if node.inside else "",
            [_exit(edge) for edge in diagram.edges if edge.source == node.name],
        )
        for node in diagram.nodes
    ]
    drawable = len(boxes) <= MAX_NODES and len(diagram.edges) <= MAX_EDGES
    return {
        "diagram": diagram,
        "boxes": boxes,
        "subgraphs": [box for box in boxes if box.inside_url],
        "enclosing_url": diagram.enclosing and links.to(diagram.enclosing),
        "legend": {
            "conditional": any(edge.conditional for edge in diagram.edges),
            "guessed": any(edge.guessed for edge in diagram.edges),
            "asked": any(node.asked for node in diagram.nodes),
            "failed": any(node.failed or node.failures for node in diagram.nodes),
        },
    } | (_draw(diagram, boxes) if drawable else {})


def _draw(diagram: Diagram, boxes: list[Box]) -> dict[str, Any]:
    widths = {box.node.name: box.width for box in boxes}
    drawing = layout.draw(widths, [(edge.source, edge.target) for edge in diagram.edges], END)
    for box in boxes:
        slot = drawing.slots[box.node.name]
        box.x, box.y = round(slot.x), slot.top
    lines = [
        (edge, "taken" if edge.taken else "next" if edge.next else "idle", path)
        for edge, path in zip(diagram.edges, drawing.paths.values(), strict=True)
    ]
    # Small drawings shrink to fit a phone. Larger ones scroll, or their names could not be read.
    fit = "small" if drawing.width <= 440 else "medium" if drawing.width <= 700 else "large"
    lines.sort(key=lambda line: _LOOKS.index(line[1]))
    return {"drawing": drawing, "fit": fit, "looks": _LOOKS, "arrows": lines}
