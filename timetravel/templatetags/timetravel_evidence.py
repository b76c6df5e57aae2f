"""For templates that a project overrides. Ours read `Row.outside`."""

from django import template
from django.template.context import Context

from timetravel.web.timeline import Row

register = template.Library()


@register.simple_tag(takes_context=True)
def outside_actions(context: Context, row: Row) -> list[tuple[str, str]]:
    return [(label, row.passing_drawing) for label in row.outside]
