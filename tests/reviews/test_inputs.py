import datetime as dt
from decimal import Decimal

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from tests.formats.stored import reread
from timetravel.errors import Invalid
from timetravel.formats.values import same
from timetravel.reviews.context import StateField
from timetravel.reviews.forms.builder import input_for
from timetravel.reviews.forms.widgets import UNSET


def typed(value, text, **declared):
    found = input_for("edits", StateField("x", value is not None, reread(value), **declared))
    found.bind({"edits.x": text, "was.edits.x": found.was})
    return found.value()


@pytest.mark.parametrize(
    ("value", "text", "sent"),
    [
        (1, " 12 ", 12),
        (0.5, "1", 1.0),
        (True, "false", False),
        ("007", "008", "008"),
        ("text", "", ""),
        ("one", "two\r\nlines", "two\nlines"),
        (Decimal("19.990"), "20.500", "20.500"),
        (dt.date(2024, 2, 29), "2024-03-01", "2024-03-01"),
        ([1], '[1, "2", null]', [1, "2", None]),
    ],
)
def test_an_input_gives_back_its_fields_type(value, text, sent):
    assert same(typed(value, text), sent)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *((0.5, text) for text in ("1,250", "1 250", "nan", "1_0", "", "\u0661\u0662")),
        (1, "1.5"),
        (Decimal(1), "$5"),
        (dt.date(2024, 2, 29), "01/02/2024"),
        ({}, "{'a': 1}"),
    ],
)
def test_ambiguous_or_wrong_text_is_refused(value, text):
    with pytest.raises(Invalid, match=r"^x (must be|is not valid JSON)"):
        typed(value, text)


@pytest.mark.parametrize(
    "value",
    ["\nleading", "cr\r\nlf", "nul\x00", "  ", 1e22, float("nan"), 2**63, {"k": {1, 2}}, b"\xff"],
)
def test_a_field_that_the_browser_sends_back_as_it_was_is_not_an_edit(value):
    shown = input_for("edits", StateField("x", True, reread(value))).initial_text
    assert typed(value, shown.replace("\n", "\r\n")) is UNSET


def test_an_unset_field_takes_its_declared_type_and_stays_unset_if_blank():
    declared = {"schema": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}
    assert (typed(None, "3", **declared), typed(None, " ", **declared)) == (3, UNSET)


def test_messages_are_edited_and_removed_one_by_one():
    talk = reread([HumanMessage("a", id="1"), AIMessage("b", id="2"), HumanMessage("c", id="3")])
    found = input_for("edits", StateField("messages", True, talk, messages=True))
    found.bind({found.parts[1].name: "B", f"tick.{found.parts[2].name}": "on"})
    assert [(message["id"], message["content"]) for message in found.value()] == [
        ("1", "a"),
        ("2", "B"),
    ]


@pytest.mark.parametrize(("value", "text"), [(0.5, "1.123456789012345678"), ([], "[1e-999]")])
def test_a_number_that_would_be_rounded_is_refused(value, text):
    with pytest.raises(Invalid, match="more digits than a float can hold"):
        typed(value, text)
    assert typed([], "[0.10000000000000001, 1.50, 2e3]") == [0.1, 1.5, 2000.0]
