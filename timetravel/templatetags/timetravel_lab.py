"""Tags for experiments, on their own pages and in the thread page's slots."""

from django import template

from timetravel.experiments.describing import summary_of
from timetravel.experiments.queries import experiment_of
from timetravel.formats.wording import duration
from timetravel.web.markup import visible

register = template.Library()
register.filter("fork_summary", lambda fork: visible(summary_of(fork)))
register.filter(duration)
register.simple_tag(experiment_of)


@register.filter
def node_path(path: str) -> str:
    names = {"__start__": "START", "__end__": "END"}
    return visible(" › ".join(names.get(part, part) for part in path.split("|")))
