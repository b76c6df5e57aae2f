"""In Chromium, nothing that a reviewer corrected is dropped unseen."""

import re
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from tests.browser.test_reviews import Office, finish, pick, send
from tests.reviews import shapes
from tests.support import bank
from tests.support.apps import Application
from tests.support.browsers import serious_violations, sign_in

POLICIES = """
[queues.wires]
when = "args.amount > 1000"
two_approvals_when = "true"

[queues.transfers]
when = "state.amount > 1000"
two_approvals_when = "true"
"""


@pytest.fixture(scope="module")
def office(module_dashboard):
    folder = module_dashboard.folder
    (folder / "timetravel.toml").write_text(POLICIES)
    names = ("batched", "per_call", "typed")
    graphs = [f"--graph={name}={shapes.__name__}:{name}" for name in names]
    graphs += [
        f"--graph={name}={bank.__name__}:{name}" for name in ("transfer", "form", "approval")
    ]
    with Application(str(folder / "store.sqlite"), folder) as app:
        module_dashboard.serve(app.address, *graphs)
        yield Office(module_dashboard, app)


@pytest.fixture
def page(page, office):
    sign_in(page, office.dashboard.link_for("reviewer"))
    return page


@pytest.fixture
def other(browser, office):
    with browser.new_context() as context:
        tab = context.new_page()
        sign_in(tab, office.dashboard.link_for("reviewer", name="reviewer-2"))
        yield tab


def propose(office, thread_id, *amounts, graph=shapes.batched):
    calls = [("refund", {"order": f"A{at}", "amount": n}) for at, n in enumerate(amounts)]
    office.app.invoke(graph, thread_id, shapes.asking(*calls))


def correct(place, amount):
    pick(place, "Edit")
    place.get_by_label("amount", exact=True).fill(amount)


def press(page, *keys):
    expect(page.locator("#decision")).to_have_attribute("data-ready", "")
    for key in keys:
        page.keyboard.press(key)


def test_approving_after_a_correction_sends_nothing_until_one_of_them_is_chosen(page, office):
    for thread_id in ("kept", "discarded"):
        propose(office, thread_id, 150)
        office.open(page, thread_id)
        correct(page, "15")
        pick(page, "Approve")
        send(page)
        expect(page.locator("#error")).to_contain_text("amount 15 in place of 150")
        assert (office.received(thread_id), serious_violations(page)) == ([], [])
        if thread_id == "kept":
            pick(page, "Edit")
        else:
            page.get_by_label("Discard").check()
        finish(page)
    assert office.received("kept") == ["'refund' 'A0' 15.0 False"]
    assert office.received("discarded") == ["'refund' 'A0' 150.0 False"]


def test_saving_edits_or_leaving_by_key_does_not_drop_a_correction(page, office):
    propose(office, "left", 150)
    office.open(page, "left")
    correct(page, "15")
    press(page, "Escape", "u")
    page.wait_for_url("**/reviews/")
    office.open(page, "left")
    send(page, "Only save edits")
    expect(page.locator("#error")).to_contain_text("Saving edits keeps no answer")
    expect(page.get_by_label("amount", exact=True)).to_have_value("15")


def test_a_second_approver_starts_from_the_correction_and_no_key_discards_it(page, other, office):
    propose(office, "wire", 9000)
    for tab in (page, other):
        office.open(tab, "wire")
    correct(page, "6000")
    send(page)
    expect(page.locator("#first-approval")).to_be_visible()

    pick(other, "Approve")  # on the page from before the first approval
    send(other)
    expect(other.locator("#error")).to_contain_text("corrected this after you opened it")

    office.open(other, "wire")
    expect(other.get_by_label("amount", exact=True)).to_have_value("6000")
    expect(other.locator(".call-form")).not_to_contain_text("9000")
    press(other, "1", "Control+Enter")
    expect(other.locator("#error")).to_contain_text("amount 6000 in place of 9000")
    assert serious_violations(other) == []

    office.open(other, "wire")
    other.get_by_role("button", name="Give the second approval").dblclick()
    expect(other.locator("#run-status")).to_have_text("succeeded")
    assert office.received("wire") == ["'refund' 'A0' 6000.0 False"]


def test_a_second_approvers_own_edit_keeps_the_first_ones(page, other, office):
    office.app.start("transfer", "transfer", amount=Decimal("9000.00"))
    office.open(page, "transfer")
    page.get_by_label("amount").fill("6000.00")
    send(page, "Give the first approval")
    expect(page.locator("#first-approval")).to_be_visible()
    office.open(other, "transfer")
    expect(other.get_by_label("amount")).to_have_value("6000.00")
    other.get_by_label("note").fill("Rang them")
    send(other, "Send mine instead")
    expect(other.locator("#first-approval")).to_contain_text("Rang them")
    page.reload()
    finish(page, "Give the second approval")
    assert "Decimal('6000.00')" in office.app.payments()


def test_the_side_by_side_and_bulk_pages_keep_a_correction_too(page, other, office):
    propose(office, "pair", 9000, 8000, graph=shapes.per_call)
    office.open(page, "pair", 2)
    page.get_by_role("link", name="Answer them together").click()
    first = page.locator(".call-form", has_text="orderA0")
    correct(first, "6000")
    pick(first, "Approve")
    send(page, "Send the answers")
    expect(page.locator("#error")).to_contain_text("amount 6000.0 in place of 9000")
    pick(first, "Edit")
    send(page, "Send the answers")
    expect(page.locator("#results")).to_be_visible()

    other.goto(f"{office.dashboard.url}/reviews/?queue=wires")
    for box in other.get_by_label("Select the review of pair").all():
        box.check()
    send(other, "Approve selected")
    expect(other.locator(".approval")).to_contain_text(re.compile("9000.*6000", re.S))
    expect(other.get_by_text("It will be left out")).to_have_count(1)

    office.open(other, "pair", 2)
    other.get_by_role("link", name="Answer them together").click()
    corrected = other.locator(".call-form", has_text="orderA0")
    expect(corrected.get_by_label("amount", exact=True)).to_have_value("6000.0")
    other.get_by_label("Give the second approval").check()
    assert serious_violations(other) == []
    send(other, "Send the answers")
    expect(other.locator("#results .status")).to_have_text(["succeeded"])
    assert office.received("pair") == ["'refund' 'A0' 6000.0 False"]


def test_text_that_was_written_is_not_dropped_for_yes(page, office):
    office.app.start("approval", "written")
    office.open(page, "written")
    pick(page, "Text")
    page.get_by_label("The answer as text").fill("Only half of it")
    pick(page, "Yes")
    send(page)
    expect(page.locator("#error")).to_contain_text("the text “Only half of it”")


def test_a_branch_that_was_filled_in_is_not_dropped_for_another(page, office):
    office.app.start(shapes.typed, "branches")
    office.open(page, "branches")
    form = page.locator(".answer-form")
    form.get_by_label("grade").select_option("b")
    form.get_by_label("final").select_option("no")
    for name in ("total", "share"):
        form.get_by_label(name).fill("1")
    pick(form, "Card")
    form.get_by_label("last_four").fill("4242")
    pick(form, "Cheque")
    form.get_by_label("post_on").fill("2027-01-04")
    send(page)
    expect(page.locator("#error")).to_contain_text("what you entered under “card”")
    form.get_by_label("Discard").check()
    finish(page)


def test_a_question_that_wants_a_value_offers_no_yes_or_no(page, office):
    office.app.start("form", "name")
    office.open(page, "name")
    expect(page.locator(".choice")).to_have_text([re.compile("Text"), re.compile("JSON")])


def test_saving_edits_keeps_the_answer_to_a_call_as_a_draft(page, office):
    def reword(thread_id):
        propose(office, thread_id, 150)
        office.open(page, thread_id)
        page.locator("#state").evaluate("state => (state.open = true)")
        page.locator("#state").get_by_text("Edit or remove").click()
        page.get_by_label("human message 0").fill("Reworded")

    reword("reasoned")
    pick(page, "Reject")
    page.get_by_label("What to tell the agent").fill("Too late")
    finish(page, "Only save edits")
    office.open(page, "reasoned")
    expect(page.get_by_label("What to tell the agent")).to_have_value("Too late")

    reword("corrected")
    correct(page, "15")
    send(page, "Only save edits")
    page.get_by_label("Keep as an unsent draft").check()
    finish(page, "Only save edits")
    office.open(page, "corrected")
    expect(page.locator(".draft")).to_contain_text("has not been sent")
    expect(page.get_by_label("amount", exact=True)).to_have_value("15")
    finish(page)
    assert office.received("corrected") == ["'refund' 'A0' 15.0 False"]


def test_saving_edits_keeps_a_filled_in_form_as_a_draft(page, office):
    office.app.start(shapes.typed, "filled")
    office.open(page, "filled")
    form = page.locator(".answer-form")
    form.get_by_label("total").fill("12.50")
    pick(form, "Card")
    form.get_by_label("last_four").fill("4242")
    page.locator("#state").evaluate("state => (state.open = true)")
    page.locator("#state").get_by_label("amount").fill("70.00")
    finish(page, "Only save edits")
    office.open(page, "filled")
    expect(form.get_by_label("total")).to_have_value("12.50")
    expect(form.get_by_label("last_four")).to_have_value("4242")
