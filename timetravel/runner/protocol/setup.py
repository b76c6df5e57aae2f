"""What an engineer is asked about a graph, once: its nodes and its context."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from timetravel.errors import Invalid

# The `field` of a refusal that setting the graph up would cure. Pages link to the set-up for it.
SETUP = "setup"

# What an experiment does with a node. A `builtin` one is LangChain's own, and runs unasked.
NodeClass = Literal["safe", "guarded", "builtin", "unclassified"]


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """A node or an `@task`: what its code says about it, and that code."""

    marked: NodeClass = "unclassified"
    code: str = ""


class ContextRefused(Invalid):
    """A run's context lacks something. `unsure` are the fields whose defaults might do."""

    def __init__(self, message: str, unsure: list[str]) -> None:
        super().__init__(message, field=SETUP)
        self.unsure = unsure


def require_context(
    fields: Mapping[str, bool], supplied: Collection[str], defaults: Collection[str]
) -> None:
    """Raise `ContextRefused` unless a run may start with only the `supplied` fields.

    `fields` says of each field whether it is required. `defaults` are those that may be left out.
    """
    absent = [name for name in fields if name not in supplied]
    unsure = [name for name in absent if not fields[name] and name not in defaults]
    if missing := [name for name in absent if fields[name]]:
        raise ContextRefused(
            f"The graph needs {', '.join(missing)} in its context, which checkpoints do not keep. "
            "An engineer has to supply it from a context hook.",
            unsure,
        )
    if unsure:
        raise ContextRefused(
            f"Checkpoints do not keep what the application passed for {', '.join(unsure)} in the "
            "graph's context, and the default may be wrong. An engineer can supply it from a "
            "context hook, or say once in the graph's set-up that the default is right.",
            unsure,
        )
