"""Inputs for a state's fields: masked, and with a nested value laid out part by part."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from timetravel.access.masking import masked_field
from timetravel.formats.messages import as_message
from timetravel.formats.values import Typed, plain, same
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


def with_edits(fields: dict[str, Field], edits: dict[str, Any]) -> list[Field]:
    """The fields as somebody else's edits would leave them."""
    return [
        replace(field, is_set=True, value=typed_like(field.value, edits[name]))
        if name in edits
        else field
        for name, field in fields.items()
    ]


def typed_like(old: Any, new: Any) -> Any:
    """Plain data with the type labels of the value that it replaces, as the executor keeps them."""
    if same(plain(old), new):
        return old
    if isinstance(old, Typed) and type(plain(old)) is type(new):
        return replace(old, value=typed_like(old.value, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: typed_like(old.get(name), item) for name, item in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        # Items move when one is removed, so each looks first for its own ID.
        by_id = {found.id: item for item in old if (found := as_message(item)) and found.id}
        ids = [found and found.id for found in map(as_message, new)]
        twins = [
            by_id.get(key or "", old[at] if at < len(old) else None) for at, key in enumerate(ids)
        ]
        return list(map(typed_like, twins, new))
    return new
