"""Refusing a run on a thread that an older saver or LangGraph wrote, where it would go wrong.

Most of what a new LangGraph writes, an old one reads. These are the known exceptions, each told by
what the application itself has stored. Some older savers also leave out what a run needs.
"""

import json
from importlib.metadata import PackageNotFoundError, version

from langgraph.graph.state import CompiledStateGraph

from timetravel.errors import Invalid
from timetravel.formats.channels import graph_path
from timetravel.formats.rows import LEAVES, Key
from timetravel.formats.tasks import Kind, Task
from timetravel.formats.values import plain

from .compat import Graph, copies_config_to_metadata, injected_state, is_tool_node
from .fields import levels
from .pauses import Paused

_PREBUILT = ("langgraph.prebuilt.", "langchain.agents.")
# In `context_defaults`, this says that the nodes need no value of the call's `configurable`.
_NO_CONFIG = "configurable"


def require_readable_later(graph: Graph, paused: Paused) -> None:
    """Raise if the application could not go on with the thread after this job."""
    if _keeps_all_values_in_blobs(paused):
        raise _refusal(
            "langgraph-checkpoint-postgres",
            "would not find the numbers and text in a checkpoint that is written from here",
        )
    for key in paused.standing.heads if paused.job.action == "resume" else ():
        if (level := levels(graph).get(graph_path(key.ns))) and any(
            _would_misread_calls(level, task) for task in paused.history.tasks(key)
        ):
            raise _refusal("LangGraph", "could not run the tool calls that are scheduled from here")


def require_stored_config(paused: Paused) -> None:
    """Raise if the saver dropped the call's config, so that nodes would take their defaults."""
    row = paused.history.row(Key("", paused.job.heads[""]))
    on_mongodb = row is not None and row.metadata.codec == LEAVES
    if on_mongodb and _NO_CONFIG not in paused.job.context_defaults and _mongodb_drops_config():
        raise Invalid(
            "This langgraph-checkpoint-mongodb does not store a call's `configurable` values, so "
            "the run would lack them. Supply them from a context hook. If the application passes "
            f'only a thread ID, set context_defaults = ["{_NO_CONFIG}"] for the graph.'
        )


def _mongodb_drops_config() -> bool:
    """Its saver keeps none of the config until 0.2, and only the metadata until 0.5."""
    try:
        release = tuple(map(int, version("langgraph-checkpoint-mongodb").split(".")[:2]))
    except PackageNotFoundError:
        return False  # opening the store says so
    return release < (0, 2) or (release < (0, 5) and not copies_config_to_metadata())


def _refusal(package: str, trouble: str) -> Invalid:
    return Invalid(
        f"The thread was written with an older {package}, which {trouble}. Give the interpreter "
        "that runs the application, with --python."
    )


def _keeps_all_values_in_blobs(paused: Paused) -> bool:
    """Whether the Postgres saver is older than 2.0.23, and so reads no value from the JSON."""
    row = paused.history.row(Key("", paused.job.heads[""]))
    if row is None or row.body.codec != "jsonb":
        return False
    return "channel_values" not in json.loads(row.body.data)


def _would_misread_calls(graph: Graph, task: Task) -> bool:
    """Whether a prebuilt agent was sent this tool call in another form than it sends here.

    A call is sent either alone in a list, or in a dict with the state. A version that sends the
    first cannot read the second, and one that sends the second finds no state in the first.
    """
    node = graph.nodes.get(task.name or "")
    if task.kind != Kind.SEND or node is None or not is_tool_node(node.bound):
        return False
    if (sends_state := _sends_state(graph)) is None:
        return False
    if isinstance(plain(task.argument), list):
        return sends_state
    return not sends_state and any(map(injected_state, node.bound.tools_by_name.values()))


def _sends_state(graph: Graph) -> bool | None:
    """Whether a prebuilt agent sends the state with each tool call. None for any other graph."""
    branches = graph.builder.branches.values() if isinstance(graph, CompiledStateGraph) else ()
    for branch in (branch for named in branches for branch in named.values()):
        router = getattr(branch.path, "func", None)
        if router and getattr(router, "__module__", "").startswith(_PREBUILT):
            return "ToolCallWithContext" in router.__globals__
    return None
