"""Reviewers decide reviews in Chromium, against real graphs and one real server."""

import re
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from tests.reviews import shapes
from tests.support.apps import Application
from tests.support.browsers import serious_violations, sign_in
from tests.support.dashboards import wait_for

POLICIES = """
[queues.large]
when = "state.amount > 1000"
two_approvals_when = "true"
instructions = "Ring the **customer** first."

[queues.keys]
when = "state.note == 'keys'"

[queues.bulk]
when = "state.note == 'bulk'"

[[buttons]]
graph = "buttoned"
label = "Ship it"
answer = { go = true, via = "sea" }

[[buttons]]
graph = "transfer"
label = "Not for this graph"
answer = 0
"""
REFUND = ("refund", {"order": "A1", "amount": 10})


class Office:
    def __init__(self, dashboard, app):
        self.dashboard, self.app = dashboard, app

    def reviews(self, thread_id, count=1):
        def found():
            results = self.dashboard.api(f"reviews/?status=open&thread_id={thread_id}")[1][
                "results"
            ]
            return len(results) == count and results

        return wait_for(found)

    def open(self, page, thread_id, count=1):
        page.goto(f"{self.dashboard.url}/reviews/{self.reviews(thread_id, count)[0]['id']}/")

    def received(self, thread_id):
        lines = [line.partition(" ") for line in self.app.payments()]
        return [rest for name, _, rest in lines if name == thread_id]


@pytest.fixture(scope="module")
def office(module_dashboard):
    folder = module_dashboard.folder
    (folder / "timetravel.toml").write_text(POLICIES)
    graphs = [f"--graph={name}={shapes.__name__}:{name}" for name in shapes.NAMES]
    with Application(str(folder / "store.sqlite"), folder) as app:
        module_dashboard.serve(app.address, "--graphs", app.langgraph_json(), *graphs)
        yield Office(module_dashboard, app)


@pytest.fixture
def page(page, office):
    sign_in(page, office.dashboard.link_for("reviewer"))
    return page


def send(page, name="Send answer"):
    page.get_by_role("button", name=name).click()


def finish(page, name="Send answer"):
    send(page, name)
    expect(page.locator("#run-status")).to_have_text("succeeded")


def pick(place, name):
    place.get_by_role("radio", name=re.compile(f"^{name}")).check()


def test_batched_tool_calls_are_each_decided_only_as_allowed(page, office):
    mail = ("mail", {"to": ["a@x.example"], "text": "Hi", "api_key": "sk-planted"})
    office.app.invoke(
        shapes.batched, "batched", shapes.asking(REFUND, mail, REFUND, REFUND, REFUND)
    )
    office.open(page, "batched")
    calls = page.locator(".call-form").all()
    expect(calls[1].locator(".choice")).to_have_text([re.compile("Approve"), re.compile("Edit")])
    pick(calls[0], "Edit")
    calls[0].get_by_label("amount").fill("7.5")
    pick(calls[1], "Edit")
    calls[1].get_by_role("button", name="Add an item").click()
    page.keyboard.type("b@x.example")
    pick(calls[2], "Reject")
    calls[2].get_by_label("What to tell the agent").fill("A duplicate")
    pick(calls[3], "Respond")
    calls[3].get_by_label("Your response").fill("Done by phone")
    send(page)
    expect(page.locator("#error")).to_contain_text("Choose what to do with refund")
    assert (serious_violations(page), "planted" in page.content()) == ([], False)
    pick(calls[4], "Approve")
    finish(page)
    assert sorted(office.received("batched")) == [
        "'mail' ['a@x.example', 'b@x.example'] 'Hi' 'sk-planted'",
        "'refund' 'A1' 10.0 False",
        "'refund' 'A1' 7.5 False",
    ]
    told = " ".join(m.text for m in office.app.state(shapes.batched, "batched").values["messages"])
    assert "with reason: A duplicate" in told and "Done by phone" in told
    expect(page.locator("#executed")).to_contain_text(
        re.compile(r"amount\s*7.5.*did not run", re.S)
    )
    assert serious_violations(page) == []


def test_calls_that_ask_one_by_one_are_answered_together_or_alone(page, office):
    calls = [("refund", {"order": order, "amount": 10}) for order in "ABC"]
    office.app.invoke(shapes.per_call, "per-call", shapes.asking(*calls))
    office.open(page, "per-call", 3)
    page.get_by_role("link", name="Answer them together").click()
    first, second = (page.locator(".call-form", has_text=f"order{name}") for name in "AB")
    pick(first, "Edit")
    first.get_by_label("express").select_option("yes")
    pick(second, "Reject")
    assert serious_violations(page) == []
    send(page, "Send the answers")
    expect(page.locator("#results .status")).to_have_text(["succeeded"] * 2)
    office.open(page, "per-call")
    pick(page, "Approve")
    finish(page)
    assert office.received("per-call") == ["'refund' 'A' 10.0 True", "'refund' 'C' 10.0 False"]


def test_an_agent_inbox_request_keeps_the_types_of_its_arguments(page, office):
    for kind, as_text in (("Accept", True), ("Edit", False), ("Respond", False)):
        office.app.start(shapes.inbox, kind, urgent=as_text)
        office.open(page, kind)
        expect(page.locator(".call-form strong")).to_have_text("this")
        expect(page.get_by_role("radio", name="Ignore")).to_have_count(0)
        pick(page, kind)
        if kind != "Accept":
            page.locator(".call-form").get_by_label(
                "amount" if kind == "Edit" else "Your response"
            ).fill("5")
        finish(page)
    action = "{'action': 'refund', 'args': {'order': 'A1', 'amount': %s}}"
    assert [office.received(kind) for kind in ("Accept", "Edit", "Respond")] == [
        [f"[{{'type': 'accept', 'args': {action % 10}}}]"],
        [f"[{{'type': 'edit', 'args': {action % 5}}}]"],
        ["[{'type': 'response', 'args': '5'}]"],
    ]


def test_a_response_schema_becomes_a_form_whose_values_keep_their_types(page, office):
    office.app.start(shapes.typed, "typed")
    office.open(page, "typed")
    form = page.locator(".answer-form")
    form.get_by_label("grade").select_option("b")
    form.get_by_label("total").fill("1200.10")
    form.get_by_label("share").fill("1")
    form.get_by_label("final").select_option("no")
    pick(form, "Cheque")
    form.get_by_label("post_on").fill("2027-01-04")
    for sku, count in (("007", "0"), ("gone", "1")):
        form.get_by_role("button", name="Add an item").click()
        form.get_by_label("sku").last.fill(sku)
        form.get_by_label("count").last.fill(count)
    form.get_by_label("Remove").last.check()
    send(page)
    expect(page.locator("#error")).to_contain_text("lines.0.count")
    assert serious_violations(page) == []
    form.get_by_label("count").first.fill("2")
    finish(page)
    assert office.received("typed") == [
        "{'grade': 'b', 'total': Decimal('1200.10'), 'share': 1.0, 'final': False, 'note': None, "
        "'pay_by': {'method': 'cheque', 'post_on': datetime.date(2027, 1, 4)}, "
        "'lines': [{'sku': '007', 'count': 2}]}"
    ]


def test_any_other_value_takes_yes_no_text_json_or_a_named_button(page, office):
    for kind, text in (("No", ""), ("Text", "null"), ("JSON", "null"), ("Ship it", "")):
        office.app.start(shapes.buttoned if kind == "Ship it" else shapes.anything, kind[:4])
        office.open(page, kind[:4])
        expect(page.locator(".choice")).to_have_count(1 if kind == "Ship it" else 4)
        pick(page, kind)
        if text:
            page.get_by_label(re.compile(f"The answer as {kind}", re.I)).fill(text)
        finish(page)
    found = [office.received(name) for name in ("No", "Text", "JSON", "Ship")]
    assert found == [["False"], ["'null'"], ["None"], ["{'go': True, 'via': 'sea'}"]]


def test_a_rejected_breakpoint_ends_the_run_without_its_node(page, office):
    office.app.start("transfer", "rejected", amount=Decimal("1.11"))
    office.open(page, "rejected")
    finish(page, "Reject and end the run")
    state = office.app.state("transfer", "rejected")
    assert (state.next, "Decimal('1.11')" in office.app.payments()) == ((), False)


def test_the_button_and_the_preview_follow_an_edit_past_the_threshold(page, office):
    office.app.start("transfer", "raised", amount=Decimal("70.00"))
    office.open(page, "raised")
    page.get_by_label("amount").fill("7000.00")
    expect(page.locator("#preview")).to_contain_text("it takes two approvals")
    expect(page.get_by_role("button", name="Approve and resume")).to_have_count(0)
    page.get_by_label("amount").fill("80.00")
    expect(page.get_by_role("button", name="Approve and resume", exact=True)).to_be_visible()
    page.get_by_label("amount").fill("7000.00")
    send(page, "Give the first approval")
    expect(page.get_by_text("nothing runs until then")).to_be_visible()
    expect(page.locator("#preview")).to_contain_text("Runs next")
    expect(page.locator("#takes-two")).to_have_count(0)  # one more is all that it now takes


def test_two_reviewers_see_each_other_and_both_approve_a_large_transfer(page, office, browser):
    office.app.start("transfer", "large", amount=Decimal("7000.00"))
    with browser.new_context() as context:
        other = context.new_page()
        sign_in(other, office.dashboard.link_for("reviewer", name="reviewer-2"))
        for tab in (page, other):
            office.open(tab, "large")
        expect(page.get_by_text("Ring the customer first.")).to_be_visible()
        page.get_by_label("amount").fill("6500.00")
        page.get_by_text("Comment or assign").click()
        page.get_by_label("A comment for colleagues").fill("They confirmed 6,500")
        send(page, "Add the comment")
        expect(other.locator("#team-state")).to_contain_text(
            re.compile("reviewer is working on this.*6,500", re.S)
        )
        send(other, "Give the first approval")
        expect(other.locator("#error")).to_contain_text("Take it over first")

        expect(page.get_by_label("amount")).to_have_value("6500.00")
        send(page, "Give the first approval")
        expect(page.get_by_role("button", name="Give the second approval")).to_be_disabled()
        other.get_by_role("link", name="Reload it").click()
        expect(other.locator("#first-approval")).to_contain_text(
            re.compile("7000.00.*6500.00", re.S)
        )
        assert (serious_violations(other), "Decimal('6500.00')" in office.app.payments()) == (
            [],
            False,
        )
        finish(other, "Give the second approval")
        expect(other.locator("#decided")).to_contain_text(
            re.compile("First approval.*reviewer,.*reviewer-2", re.S)
        )
    assert office.app.payments().count("Decimal('6500.00')") == 1


def test_ten_reviews_are_cleared_without_the_mouse(page, office):
    names = [f"keys-{number}" for number in range(10)]
    for number, name in enumerate(names):
        office.app.start(
            "transfer" if number % 2 else shapes.anything, name, note="keys", amount=Decimal(77)
        )
    office.reviews(names[-1])
    page.goto(f"{office.dashboard.url}/reviews/?queue=keys")
    page.keyboard.press("?")
    expect(page.get_by_role("dialog")).to_contain_text("Submit, and open the next review")
    for key in ("Escape", "j", "j", "k", "Enter"):
        page.keyboard.press(key)
    for number, name in enumerate(names):
        expect(page.locator("h1")).to_contain_text(name)
        expect(page.locator("#decision")).to_have_attribute("data-ready", "")
        if not number % 2:
            page.keyboard.press("1")
        page.keyboard.type("rchecked")
        page.keyboard.press("Control+Enter")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    wait_for(lambda: office.app.payments().count("Decimal('77')") == 5)
    assert [office.received(name) for name in names[::2]] == [["True"]] * 5


def test_like_reviews_are_approved_in_bulk_and_the_selection_outlives_a_poll(page, office):
    for number in range(3):
        office.app.start("transfer", f"bulk-{number}", note="bulk", amount=Decimal(30 + number))
    page.goto(f"{office.dashboard.url}/reviews/?queue=bulk")
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator("tbody tr")).to_have_count(3)
    approve = page.get_by_role("button", name="Approve selected")
    expect(approve).to_be_disabled()
    expect(approve).to_have_accessible_description("None selected")
    page.get_by_label("Select all on this page").check()
    page.get_by_label("Select the review of bulk-1").uncheck()
    office.app.start("transfer", "bulk-3", note="bulk")
    expect(page.locator("tbody tr")).to_have_count(4)
    expect(page.locator("#selected")).to_have_text("2 selected")
    send(page, "Approve selected")
    page.get_by_label("Reason").fill("Month end")
    assert serious_violations(page) == []
    send(page, "Approve all 2")
    expect(page.locator("#results .status")).to_have_text(["succeeded"] * 2)
    assert [office.app.payments().count(f"Decimal('{amount}')") for amount in (30, 31, 32)] == [
        1,
        0,
        1,
    ]
