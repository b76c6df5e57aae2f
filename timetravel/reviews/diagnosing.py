"""Names in the queues' settings that match nothing. A misspelt one would switch a policy off."""

from collections.abc import Iterator

from timetravel import conf
from timetravel.access.users import find_user
from timetravel.models import Graph, Source


def policy_problems(graphs: list[Graph]) -> Iterator[str]:
    """Graphs and nodes are checked only if some graph is loaded."""
    config = conf.current()
    levels = [level for graph in graphs for level in graph.info.get("levels", {}).values()]
    known = {
        "source": set(Source.objects.values_list("name", flat=True)) | config.sources.keys(),
        "graph": {graph.name for graph in graphs},
        "node": {node for level in levels for node in level["nodes"]},
    }
    named = [
        (f"queues.{name}", kind, value)
        for name, queue in config.queues.items()
        for kind, values in (
            ("source", queue.sources),
            ("graph", queue.graphs),
            ("node", queue.nodes),
        )
        for value in values
    ]
    for button in config.buttons:
        place = f"The button {button.label!r}"
        named += [(place, "graph", button.graph), (place, "node", button.node)]
    for place, kind, value in named:
        if value and known[kind] and value not in known[kind]:
            yield f"{place} names the {kind} {value!r}, and there is none of that name."
    for name, queue in config.queues.items():
        for person in (*queue.reviewers, *queue.escalate_to):
            if not person.startswith("token:") and not find_user(person):
                yield f"queues.{name} names the user {person!r}, and there is none of that name."
