import datetime as dt
from decimal import Decimal

import pytest
from django.template.loader import render_to_string
from django.test import RequestFactory
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.stored import reread
from timetravel.errors import Invalid
from timetravel.formats.tasks import Interrupt
from timetravel.formats.values import plain, same
from timetravel.reviews.forms.answers import AnswerForm
from timetravel.reviews.forms.builder import widget_for
from timetravel.reviews.forms.widgets import UNSET

KEYWORDS = ["type", "properties", "items", "oneOf", "anyOf", "allOf", "$ref", "enum", "const"]
KEYWORDS += ["required", "default", "format", "$defs", "title", "additionalProperties"]
WORDS = ["object", "array", "string", "integer", "null", "boolean", "#", "#/$defs/type", "date"]
ANY_SCHEMA = st.recursive(
    st.sampled_from([*WORDS, None, True, 1]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4)
    ),
    max_leaves=12,
)
ANY_VALUE = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-9, 9)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


def entered(schema, data, value=UNSET):
    widget = widget_for("w", schema, value)
    widget.bind(
        {
            f"w.{name}" if name[:3] not in ("as.", "row", "rem", "tic") else name: text
            for name, text in data.items()
        }
    )
    return widget.value()


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


@pytest.mark.slow
@settings(max_examples=300)
@given(ANY_SCHEMA)
def test_any_stored_schema_gives_a_form_that_renders_and_answers_or_refuses(schema):
    form = AnswerForm(Interrupt("Well?", schema=schema), {})
    context = {"answer": form, "request": RequestFactory().get("/")}
    assert "Your answer" in render_to_string("timetravel/reviews/_answer.html", context)
    try:
        form.answer()
    except Invalid as error:
        assert "is needed" in str(error)


@given(ANY_VALUE, ANY_SCHEMA)
@pytest.mark.slow
def test_what_is_left_alone_comes_back_exactly_beside_an_edit(value, schema):
    found = entered(record(kept=schema), {"note": "new"}, {"kept": value, "note": "old"})
    assert same(found, {"kept": value, "note": "new"})


def test_nested_values_keep_their_types_as_they_are_edited_added_and_removed():
    line = {"price": Decimal("1.50"), "due": dt.date(2026, 1, 31), "count": 1, "gift": False}
    value = reread({"lines": [line, line], "a.b": 1.5})
    data = {"lines.0.price": "2.00", "lines.0.gift": "true", "remove.w.lines.1": "on", "a%2Eb": "2"}
    data |= {
        "row.w.lines.n0": "1",
        "lines.n0.price": "3.10",
        "lines.n0.due": "2026-02-01",
        "lines.n0.count": "4",
    }
    assert same(
        entered(None, data, value),
        {
            "lines": [
                plain(reread(line)) | {"price": "2.00", "gift": True},
                {"price": "3.10", "due": "2026-02-01", "count": 4},
            ],
            "a.b": 2.0,
        },
    )


def test_a_blank_part_is_left_out_null_defaulted_or_asked_for():
    text, maybe = {"type": "string"}, {"type": ["integer", "null"]}
    schema = record(
        ["b", "c", "d"],
        a=text | {"default": "x"},
        b=maybe,
        c=text | {"default": "y"},
        d={"const": 1},
    )
    assert entered(schema, {}) == {"b": None, "c": "y", "d": 1}
    with pytest.raises(Invalid, match=r"^city is needed"):
        entered(record(["to"], to=record(["city"], city=text, zip=text)), {"to.zip": "1"})
    assert entered(record(to=record(["city"], city=text)), {}) == {}


def test_a_whole_number_with_no_schema_may_become_a_fraction_but_a_declared_one_may_not():
    assert [entered(None, {"n": text}, {"n": 10})["n"] for text in ("7.5", "7")] == [7.5, 7]
    with pytest.raises(Invalid, match="whole number"):
        entered(record(n={"type": "integer"}), {"n": "7.5"}, {"n": 10})


def test_a_recursive_schema_gives_a_form_of_bounded_size():
    node = record(
        ["name"],
        name={"type": "string"},
        left={"$ref": "#"},
        right={"$ref": "#"},
        more={"$ref": "#"},
    )
    assert entered(node, {"name": "a", "left.name": "b"}) == {"name": "a", "left": {"name": "b"}}


def test_changes_to_a_list_are_dropped_once_a_colleague_has_changed_it():
    seen, now = widget_for("w", None, ["a", "b", "c"]), widget_for("w", None, ["b", "c"])
    data = {"was.w": seen.was, "w.1": "B", "remove.w.0": "on"}
    seen.bind(data)
    now.bind(data)
    assert (seen.value(), now.value(), now.outdated) == (["B", "c"], ["b", "c"], True)


@pytest.mark.parametrize(("text", "sent"), [("12.5", 12.5), ("12", 12), ("12.50", "12.50")])
def test_a_decimal_is_sent_as_a_number_only_where_that_loses_nothing(text, sent):
    schema = record(n={"anyOf": [{"type": "number"}, {"type": "string"}]})
    assert same(entered(schema, {"n": text}), {"n": sent})


def test_a_part_with_a_default_can_be_set_to_null():
    schema = record(limit={"type": ["integer", "null"], "default": 100})
    assert entered(schema, {"tick.w.limit": "on"}) == {"limit": None}


def test_a_row_that_is_added_and_then_removed_is_no_edit():
    widget = widget_for("w", {"type": "array", "items": {"type": "string"}})
    widget.bind({"row.w.n0": "1", "w.n0": "typed", "remove.w.n0": "on"})
    assert not widget.touched
