import datetime as dt

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage

from tests.formats.stored import reread, values
from timetravel.formats.diffs import MAX_MATCHED, diff_fields, diff_words
from timetravel.formats.values import same


def diff(before, after):
    return diff_fields(reread(before), reread(after))


def item_changes(before, after):
    [change] = diff({"items": before}, {"items": after})
    return [(part.name, part.kind) for part in change.parts]


def test_fields_are_added_removed_or_changed():
    before = {"kept": 1, "gone": None, "day": dt.date(2024, 1, 1), "order": {"n": 1, "id": 7}}
    after = {"kept": 1, "new": None, "day": dt.date(2024, 1, 2), "order": {"id": 7, "n": 2}}
    assert [change.as_json() for change in diff(before, after)] == [
        {"name": "new", "kind": "added", "after": None},
        {"name": "day", "kind": "changed", "before": "2024-01-01", "after": "2024-01-02"},
        {
            "name": "order",
            "kind": "changed",
            "parts": [{"name": "n", "kind": "changed", "before": 1, "after": 2}],
        },
        {"name": "gone", "kind": "removed", "before": None},
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [(1, 1.0), (1, True), (dt.date(2024, 1, 1), "2024-01-01"), ([1], {1}), ({1: 0}, {True: 0})],
)
def test_a_change_of_type_alone_is_a_change(before, after):
    assert [change.kind for change in diff({"x": before}, {"x": after})] == ["changed"]


@pytest.mark.slow
@given(values)
def test_a_value_does_not_differ_from_another_reading_of_itself(value):
    assert diff({"x": value}, {"x": value}) == []


def test_nan_is_the_same_as_itself_even_as_a_key():
    assert same({float("nan"): [float("nan")]}, {float("nan"): [float("nan")]})


def test_an_insertion_does_not_mark_the_items_after_it():
    assert item_changes(list("abcd"), list("aXbcd")) == [("1", "added")]
    assert item_changes(list("abcd"), list("bcd")) == [("0", "removed")]
    assert item_changes(list("abcd"), list("abXd")) == [("2", "changed")]


def test_a_message_is_followed_by_its_id_through_an_edit_and_a_move():
    before = [HumanMessage("hi", id="a"), AIMessage("We sent you 10 dollars today", id="b")]
    after = [AIMessage("We sent you 12 dollars today", id="b"), HumanMessage("thanks", id="c")]
    [change] = diff({"messages": before}, {"messages": after})
    removed, edited, added = change.parts
    assert (removed.kind, removed.before.value["id"]) == ("removed", "a")
    assert (added.kind, added.after.value["id"]) == ("added", "c")
    [content] = edited.parts
    assert (edited.name, content.name) == ("0", "content")
    assert content.words[1:3] == [("removed", "10"), ("added", "12")]


def test_a_message_with_another_id_is_never_an_edit():
    old, new = AIMessage("hi", id="a"), AIMessage("hi", id="b")
    assert item_changes([old], [new]) == [("0", "removed"), ("0", "added")]
    assert "changed" not in dict(item_changes([1, old], [2, new])).values()


def test_prose_is_compared_by_word():
    assert diff_words("Allow five business days.", "Allow ten business days, please.") == [
        ("same", "Allow "),
        ("removed", "five"),
        ("added", "ten"),
        ("same", " business days"),
        ("added", ", please"),
        ("same", "."),
    ]


@pytest.mark.parametrize(
    ("lead", "old", "new", "tail"),
    [
        ("退款将在", "五", "三", "个工作日内到账。"),
        ("返金は", "明", "本", "日になります。"),
        ("お名前は𠮷", "𠮟", "𩸽", "𠮷さんです"),
        ("환불은 영업일 기준 ", "닷새", "사흘", " 안에 됩니다"),
        ("आपका पैसा ", "सोमवार", "सोलह", " को आएगा"),
    ],
)
def test_words_are_found_in_other_scripts(lead, old, new, tail):
    marked = [("same", lead), ("removed", old), ("added", new), ("same", tail)]
    assert diff_words(lead + old + tail, lead + new + tail) == marked


@pytest.mark.parametrize(
    "texts", [("held", "sent"), ("one two three", "quite another text"), ("", "a")]
)
def test_texts_with_little_in_common_have_no_word_view(texts):
    assert diff_words(*texts) == []


@pytest.mark.slow
@given(st.text("ab 漢.\n", max_size=20), st.text("ab 漢.\n", max_size=20), st.text(max_size=3))
def test_the_marked_words_spell_both_texts(old, new, tail):
    lead = "a long opening that both of the texts have in common, "
    marked = diff_words(lead + old + tail, lead + new + tail)
    assert "".join(text for mark, text in marked if mark != "added") == lead + old + tail
    assert "".join(text for mark, text in marked if mark != "removed") == lead + new + tail


def test_a_long_list_still_shows_only_what_was_appended():
    items = list(range(MAX_MATCHED * 2))
    assert item_changes(items, [*items, -1]) == [(str(len(items)), "added")]


def test_a_huge_text_is_not_cut_into_words():
    text = "word " * 300_000
    assert diff_words(text + "a", text + "b") == []


def test_a_number_and_a_run_of_changed_words_each_stay_in_one_piece():
    assert diff_words(
        "The score is 0.67, so call them now.", "The score is 0.51, so send a note."
    ) == [
        ("same", "The score is "),
        ("removed", "0.67"),
        ("added", "0.51"),
        ("same", ", so "),
        ("removed", "call them now"),
        ("added", "send a note"),
        ("same", "."),
    ]


@pytest.mark.parametrize(
    ("brief", "changed"),
    [
        (("user", "Hi"), False),
        ({"role": "user", "content": "Hi"}, False),
        (("user", "Bye"), True),
        (("assistant", "Hi"), True),
        ({"role": "user", "content": "Hi", "name": "ann"}, True),
    ],
)
def test_a_message_that_was_given_in_short_has_changed_only_if_it_says_otherwise(brief, changed):
    short, full = reread({"talk": [brief]}), reread({"talk": [HumanMessage("Hi")]})
    assert bool(diff_fields(short, full)) == bool(diff_fields(full, short)) == changed
