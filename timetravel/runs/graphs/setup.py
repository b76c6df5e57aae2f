"""A graph's set-up: which nodes an experiment may run, and which context defaults are right.

The code's marks, `timetravel.toml` and engineers' answers each have a say, and a guard from any
of them wins.
"""

import glob
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from django.db import transaction
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.permissions import Permission, may
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.formats import channels
from timetravel.models import Graph, SetupAnswer
from timetravel.runner.protocol.forks import Guards
from timetravel.runner.protocol.setup import ContextRefused, NodeClass, require_context

Kind = SetupAnswer.Kind
DEFAULT = "default"
WHO_MAY = "To set up a graph you need the role engineer or admin for every source."
_CHOICES = {Kind.NODE: ("safe", "guarded", ""), Kind.CONTEXT: (DEFAULT, "")}


@dataclass(frozen=True, slots=True)
class NodeSetup:
    """One node or `@task`, and what an experiment does with it."""

    path: str
    standing: NodeClass
    # What it would be with no answer, and what says so.
    declared: NodeClass
    declared_in: Literal["code", "timetravel.toml", ""]
    code: str
    said: SetupAnswer | None

    @property
    def answer(self) -> str:
        return self.said.answer if self.said else ""


@dataclass(frozen=True, slots=True)
class FieldSetup:
    """One field of the context, and whether a run may go without it."""

    name: str
    required: bool
    default: str
    preset: bool  # the graph's own config has a value for it
    configured: bool  # `timetravel.toml` accepts its default
    said: SetupAnswer | None

    @property
    def answer(self) -> str:
        return self.said.answer if self.said else ""

    @property
    def accepted(self) -> bool:
        return not self.required and (self.configured or self.answer == DEFAULT)


@dataclass(frozen=True, slots=True)
class Answer:
    """An answer to give, or with an empty `value` to take back.

    `seen` is the answer that the person was shown. With None, it replaces whatever is there.
    """

    kind: SetupAnswer.Kind
    name: str
    value: str
    seen: str | None = None


class GraphSetup:
    """All that has been said about a graph. It reads only the archive and the configuration."""

    def __init__(self, graph: Graph, *, live: bool = False) -> None:
        """It is about the graph's files as they are now, or with `live` about the loaded code."""
        self.graph, self._info = graph, (graph if live else graph.as_edited()).info

    @classmethod
    def named(cls, name: str) -> "GraphSetup":
        """Answers go by name, so they also hold for a graph that no server has loaded."""
        return cls(Graph.objects.defer("traceback").filter(name=name).first() or Graph(name=name))

    @cached_property
    def _rows(self) -> list[SetupAnswer]:
        return list(SetupAnswer.objects.filter(graph=self.graph.name).order_by("pk"))

    def _said(self, kind: str) -> dict[str, SetupAnswer]:
        return {row.name: row for row in self._rows if row.kind == kind}

    @property
    def node_answers(self) -> dict[str, str]:
        return {path: row.answer for path, row in self._said(Kind.NODE).items() if row.answer}

    @property
    def context_defaults(self) -> list[str]:
        """The context fields that a run may leave to their defaults."""
        answered = [name for name, row in self._said(Kind.CONTEXT).items() if row.answer == DEFAULT]
        return sorted({*answered, *configured_defaults(self.graph.name)})

    @property
    def has_hook(self) -> bool:
        return bool(self._info.get("has_hook"))

    def guards(self) -> Guards:
        config = conf.current().experiments
        safe_tools = [name for name, marked in self._info.get("tools", {}).items() if marked]
        return Guards(
            nodes=[*config.guarded_nodes, *self._info.get("guarded_nodes", [])],
            safe_tools=[*config.safe_tools, *safe_tools],
            safe_nodes=list(config.safe_nodes),
            answers=self.node_answers,
        )

    def may_block(self, guards: Guards, path: str) -> bool:
        """Whether an experiment may stop at this node, and so wants its recorded results."""
        marked = self._info.get("nodes", {}).get(path, {}).get("marked", "unclassified")
        blocked = guards.class_of(path, marked) in ("guarded", "unclassified")
        return blocked and path.rpartition("|")[2] != channels.START

    @cached_property
    def nodes(self) -> dict[str, NodeSetup]:
        """By path: those that the loaded code has, then those that only a run revealed."""
        config, said, guards = conf.current().experiments, self._said(Kind.NODE), self.guards()
        configured = Guards(config.guarded_nodes, safe_nodes=config.safe_nodes)
        unanswered = Guards(guards.nodes, safe_nodes=config.safe_nodes)
        found: dict[str, dict[str, Any]] = dict(self._info.get("nodes", {}))
        for path, row in said.items():
            if row.code and found.get(path, {}).get("marked", "builtin") == "builtin":
                found[path] = {"marked": "unclassified", "code": row.code}
        nodes = {}
        for path, info in found.items():
            declared = unanswered.class_of(path, info["marked"])
            in_settings = declared != info["marked"] and declared == configured.class_of(path)
            place: Any = "timetravel.toml" if in_settings else "code"
            nodes[path] = NodeSetup(
                path=path,
                standing=guards.class_of(path, info["marked"]),
                declared=declared,
                declared_in="" if declared == "unclassified" else place,
                code=info["code"],
                said=said.get(path),
            )
        return nodes

    @property
    def unclassified(self) -> list[str]:
        return [path for path, node in self.nodes.items() if node.standing == "unclassified"]

    @cached_property
    def fields(self) -> dict[str, FieldSetup]:
        said = self._said(Kind.CONTEXT)
        return {
            name: FieldSetup(
                name=name,
                required=name in info.get("required_context", ()),
                default=info.get("context_defaults", {}).get(name, ""),
                preset=name in info.get("preset_context", ()),
                configured=name in configured_defaults(self.graph.name),
                said=said.get(name),
            )
            for info in (self.graph.info, self._info)  # decisions still need the loaded code's
            for name in info.get("context_fields", ())
        }


def context_problem(graph: Graph, metadata: Mapping[str, Any] | None = None) -> str:
    """Why a run of the graph would be refused for its context, or an empty string.

    `metadata` is that of a thread's turn (`archive.history.turn_metadata`), which may hold some
    of the fields. What a hook supplies only shows when it is called, so that takes a rehearsal.
    """
    setup = GraphSetup(graph, live=True)
    if setup.has_hook or not graph.info.get("context_fields"):
        return ""
    fields = setup.fields.values()
    supplied = [*(metadata or ()), *(field.name for field in fields if field.preset)]
    required = {field.name: field.required for field in fields}
    try:
        require_context(required, supplied, setup.context_defaults)
    except ContextRefused as error:
        return str(error)
    return ""


def may_set_up(actor: Actor) -> bool:
    """A graph belongs to no source, so an answer reaches the threads of all of them."""
    return may(actor, Permission.EXPERIMENT)


@transaction.atomic
def set_up_graph(*, actor: Actor, graph: str, answers: list[Answer]) -> int:
    """Give all of the answers or none, and say how many changed anything."""
    if not may_set_up(actor):
        raise Forbidden(WHO_MAY)
    setup = GraphSetup.named(graph)
    changes = []
    for answer in sorted(answers, key=lambda answer: (answer.kind, answer.name)):
        _check(setup, answer)
        rows = SetupAnswer.objects.select_for_update()
        row, _ = rows.get_or_create(graph=graph, kind=answer.kind, name=answer.name)
        if row.answer == answer.value:
            continue
        if answer.seen not in (None, row.answer):
            raise Conflict(
                f"{row.actor_name} changed the answer about {answer.name} in the meantime, so "
                "nothing was saved. Look at it again."
            )
        changes.append({answer.kind.value: answer.name, "was": row.answer, "is": answer.value})
        row.answer, row.actor_name, row.answered_at = answer.value, actor.name, timezone.now()
        row.save()
    if changes:
        record(Event.GRAPH_SET_UP, actor=actor, details={"graph": graph, "answers": changes})
    return len(changes)


def open_questions(graph: Graph) -> int:
    """How many nodes and context defaults nobody has answered for. A hook may cover the latter."""
    setup = GraphSetup(graph)
    fields = [] if setup.has_hook else setup.fields.values()
    unsure = [f for f in fields if not (f.required or f.preset or f.accepted)]
    return len(setup.unclassified) + len(unsure)


def _check(setup: GraphSetup, answer: Answer) -> None:
    graph, name = setup.graph.name, answer.name
    if answer.value not in _CHOICES[answer.kind]:
        raise Invalid(f"{answer.value!r} is not an answer about {name}.")
    if answer.kind == Kind.CONTEXT:
        if name not in setup.fields:
            raise Invalid(f"The context of {graph} has no field {name!r}.", field="context")
        if answer.value and setup.fields[name].required:
            raise Invalid(f"{name} has no default: supply it from a context hook.", field="context")
    elif (node := setup.nodes.get(name)) is None:
        raise Invalid(f"The graph {graph} has no node {name!r}.", field="nodes")
    elif answer.value == "safe" and node.declared == "guarded":
        where = "the graph's code" if node.declared_in == "code" else node.declared_in
        raise Invalid(f"{name} is guarded in {where}, so change it there.", field="nodes")


def note_nodes(graph: str, codes: Mapping[str, str]) -> None:
    """Keep the code of unclassified nodes that a run met, for the set-up page to ask about."""
    setup = GraphSetup.named(graph)
    listed = setup.graph.as_edited().info.get("nodes", {})
    for path, code in sorted(codes.items()):
        if listed.get(path, {}).get("marked", "builtin") == "builtin":
            SetupAnswer.objects.update_or_create(
                graph=graph, kind=Kind.NODE, name=path, defaults={"code": code}
            )


def lines_for_nodes(paths: Iterable[str]) -> list[str]:
    """The settings that classify these nodes. Pasted as they are, they let none of them run."""
    config = conf.current().experiments
    guarded = [*config.guarded_nodes, *map(glob.escape, paths)]
    return [
        "[experiments]",
        "# These pay, send or write. They never run unasked, and take their recorded results.",
        f"guarded_nodes = {_toml_list(guarded)}",
        "# Move here each one that only reads, computes or asks a model. These really run.",
        f"safe_nodes = {_toml_list(config.safe_nodes)}",
    ]


def lines_for_context(graph: str, fields: Iterable[str]) -> list[str]:
    """The settings that accept the defaults of these fields."""
    key = graph if re.fullmatch(r"[A-Za-z0-9_-]+", graph) else json.dumps(graph, ensure_ascii=False)
    accepted = [*configured_defaults(graph), *fields]
    return [
        f"[graphs.{key}]",
        "# Only if the application never passes other values. Otherwise name a hook as `context`.",
        f"context_defaults = {_toml_list(accepted)}",
    ]


def configured_defaults(graph: str) -> list[str]:
    """The context fields whose defaults `timetravel.toml` accepts."""
    table = conf.current().graphs.get(graph)
    return list(table.context_defaults) if table else []


def _toml_list(names: Iterable[str]) -> str:
    return json.dumps(list(dict.fromkeys(names)), ensure_ascii=False)
