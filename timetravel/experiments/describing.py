"""An experiment in words: what it changes, and what it may reach."""

from dataclasses import dataclass
from typing import Any

from timetravel import conf
from timetravel.executor.graph_setup import GraphSetup
from timetravel.formats import channels
from timetravel.graphs.forks import Fork, names_node
from timetravel.models import Graph


def summary_of(data: dict[str, Any], otherwise: str = "unchanged") -> str:
    """Names only, so it needs no masking."""
    fork = Fork(**data)
    parts = {
        "sets": fork.edits,
        "adds to": fork.updates,
        "removes": fork.unset,
        "as if from": [fork.as_node] * bool(fork.as_node),
        "goes to": fork.goto,
        "restarts with": ["new input"] * (fork.input is not None),
        "changes": [*fork.context, *fork.configurable],
        "breaks": fork.faults,
        "gives a result to": [*fork.node_results, *fork.tool_results],
    }
    said = [f"{verb} {', '.join(names)}" for verb, names in parts.items() if names]
    return "; ".join(said) or otherwise


@dataclass(frozen=True, slots=True)
class Outlook:
    """Nodes by path, each with its `NodeClass`. `later` follows the declared edges."""

    next: list[tuple[str, str]]
    later: list[tuple[str, str]]
    guarded_tools: list[str]
    safe_tools: list[str]
    graph: str
    unclassified: list[str]  # those of `next` and `later`, and what their code starts


def outlook_for(graph: Graph, upcoming: list[str]) -> Outlook:
    setup = GraphSetup(graph)
    guards, levels = setup.guards(), graph.info.get("levels", {})
    reached, waiting = dict.fromkeys(upcoming), list(upcoming)
    while waiting:
        path = waiting.pop(0)
        outer, _, node = path.rpartition("|")
        edges = levels.get(outer, {}).get("edges", ())
        found = [f"{outer}|{to}".removeprefix("|") for source, to, _ in edges if source == node]
        found += [f"{path}|{channels.START}"] * (path in levels) + [outer] * bool(outer)
        for following in found:
            if following not in reached:
                reached[following] = None
                waiting.append(following)
    real = [path for path in reached if not path.rpartition("|")[2].startswith("__")]
    tools = sorted(graph.info.get("tools", {}))
    classes = {path: node.standing for path, node in setup.nodes.items()}
    within = tuple(f"{path}|" for path in reached)
    return Outlook(
        graph=graph.name,
        unclassified=[p for p in setup.unclassified if p in reached or p.startswith(within)],
        next=[(path, classes.get(path, "")) for path in dict.fromkeys(upcoming)],
        later=[(path, classes.get(path, "")) for path in real if path not in upcoming],
        guarded_tools=[name for name in tools if not guards.trusts_tool(name)],
        safe_tools=[name for name in tools if guards.trusts_tool(name)],
    )


def paths_in(graph: Graph) -> list[str]:
    """Every node of the graph and its subgraphs."""
    levels = graph.info.get("levels", {})
    return [f"{at}|{node}".removeprefix("|") for at in levels for node in levels[at]["nodes"]]


def idle_guards(graphs: list[Graph]) -> list[str]:
    """The configured guards that match no node. A misspelt one would let a refund go out again."""
    paths = [path for graph in graphs for path in [*paths_in(graph), *GraphSetup(graph).nodes]]
    configured = conf.current().experiments.guarded_nodes
    return [name for name in configured if not any(names_node([name], path) for path in paths)]
