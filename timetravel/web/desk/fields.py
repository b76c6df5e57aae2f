"""Inputs for a state's fields: masked, and with a nested value laid out part by part."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from timetravel.access.masking import masked_field
from timetravel.models import Source
from timetravel.reviews.situation import Field
from timetravel.web.inputs import Input, input_for

from .building import widget_for
from .widgets import UNSET, Data, Leaf

# Django takes 5,000 form fields, and a nested field has up to 600.
MAX_NESTED = 8


def inputs_for(
    prefix: str,
    fields: Iterable[Field],
    data: Data,
    source: Source | None,
    may_edit: Callable[[str], bool] = lambda name: True,
) -> list[Input]:
    """Render each with `reviews/_input.html`, and pass its value through `restore_masked`."""
    inputs, nested = [], 0
    for field in fields:
        shown = replace(field, value=masked_field(field.name, field.value, source))
        found = input_for(prefix, shown if field.is_set else field)
        if not may_edit(field.name):
            found = Input(found.name, found.label, "locked", field=found.field, hint=" ")
        elif found.kind == "json" and not field.messages and nested < MAX_NESTED:
            value = shown.value if field.is_set else UNSET
            tree = widget_for(f"{found.name}.in", field.schema, value, label=field.name)
            if tree and not isinstance(tree, Leaf) and tree.shape != "fixed":
                found.tree, nested = tree, nested + 1
        found.bind(data)
        inputs.append(found)
    return inputs
