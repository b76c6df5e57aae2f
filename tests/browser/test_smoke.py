"""A person does the whole job in Chromium, against the real server."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.apps import on_both_stores
from tests.support.browsers import sign_in
from tests.support.dashboards import wait_for


def enter(page, dashboard, app):
    dashboard.serve(app.address, "--graphs", app.langgraph_json())
    sign_in(page, dashboard.link)


def press(page, name):
    page.get_by_role("button", name=name).click()


@on_both_stores
@pytest.mark.smoke
def test_a_reviewer_finds_a_thread_corrects_it_and_the_application_sees_it_finish(
    page, dashboard, app
):
    app.start("transfer", "transfer-1", risk_score=0.91)
    enter(page, dashboard, app)
    page.keyboard.press("/")
    page.keyboard.type("transfer-1\n")
    expect(page.locator(".step .name")).to_have_text(["Start", "assess"])
    expect(page.locator(".step[aria-current]")).to_contain_text("live head")
    page.locator(".step", has_text="Start").click()
    expect(page.locator("#step")).to_contain_text("0.91")
    page.go_back()
    expect(page.locator("#step h2")).to_have_text("Step 1 · assess")

    page.get_by_role("link", name=re.compile("^Reviews")).click()
    page.get_by_role("link", name="Paused before transfer_funds").click()
    page.get_by_label("risk_score").fill("0,12")
    page.get_by_label("note", exact=True).fill("rate was stale")
    page.get_by_label("Reason").fill("Checked against the ledger")
    page.get_by_label("amount").press("Enter")
    before = app.rows()
    press(page, "Approve and resume")
    expect(page.locator("#error")).to_contain_text("risk_score must be a number with a point")
    expect(page.get_by_label("risk_score")).to_have_value("0,12")
    expect(page.get_by_label("Reason")).to_have_value("Checked against the ledger")

    page.get_by_label("risk_score").fill("0.12")
    page.get_by_label("speed").select_option("instant")
    expect(page.locator("#preview")).to_contain_text(re.compile(r"was\s*0.91\s*now\s*0.12"))
    expect(page.locator("#preview")).to_contain_text("Runs next: transfer_funds")
    assert app.rows() == before
    press(page, "Approve and resume")
    expect(page.locator("#outcome")).to_contain_text("The run resumed and finished")

    state = app.state("transfer", "transfer-1")
    edited = {name: state.values[name] for name in ("risk_score", "note", "speed", "outcome")}
    assert edited == {
        "risk_score": 0.12,
        "note": "rate was stale",
        "speed": "instant",
        "outcome": "sent",
    }
    assert (state.next, "tags" in state.values, app.payments()) == (
        (),
        False,
        ["Decimal('250.00')"],
    )

    page.get_by_role("link", name="Open the timeline").click()
    expect(page.locator(".step", has_text="Edit")).to_contain_text("by admin")
    page.get_by_role("link", name="Audit trail").click()
    decision = page.locator(".decision")
    expect(decision).to_contain_text("Checked against the ledger")
    expect(decision).to_contain_text(re.compile(r"was\s*0.91\s*now\s*0.12"))
    press(page, "Verify the trail")
    expect(page.get_by_text("The chain is intact")).to_be_visible()


def test_pages_follow_the_store_and_a_refused_or_stale_form_keeps_what_was_typed(
    page, dashboard, app
):
    enter(page, dashboard, app)
    page.get_by_role("link", name="Reviews").click()
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    app.start("signoff")
    expect(page.locator("#waiting-count")).to_have_text("2")
    page.get_by_role("link", name="legal?").click()
    page.get_by_label("note", exact=True).fill("mine")
    press(page, "Send answer and resume")
    expect(page.locator("#error")).to_contain_text("needs an answer")
    page.get_by_role("radio", name="Text").check()
    page.get_by_label("The answer as text").fill("fine by legal")

    finance = next(review for review in dashboard.open_reviews() if review["node"] == "finance")
    body = {"answer": "ok", "edits": {"amount": "300"}}
    dashboard.outcome(dashboard.api(f"reviews/{finance['id']}/decision/", body)[1]["run"]["id"])
    press(page, "Send answer and resume")
    expect(page.locator("#error")).to_contain_text("edited while you were reviewing")
    expect(page.get_by_label("amount")).to_have_value("300")
    expect(page.get_by_label("note", exact=True)).to_have_value("mine")

    page.get_by_role("button", name="Add an item to log").click()
    page.keyboard.type("finance already wrote this field")
    press(page, "Send answer and resume")
    expect(page.locator("#run-status")).to_have_text("refused")
    page.get_by_role("link", name="Back to the review").click()
    expect(page.get_by_label("The answer as text")).to_have_value("fine by legal")
    expect(page.get_by_label("An item of log")).to_have_value("finance already wrote this field")
    page.get_by_role("group", name="log").get_by_label("Remove").check()
    press(page, "Send answer and resume")
    expect(page.locator("#run-status")).to_have_text("succeeded")
    values = app.state("signoff").values
    assert (values["log"][1], str(values["amount"]), values["note"]) == (
        "legal? fine by legal",
        "300",
        "mine",
    )

    page.get_by_role("link", name="Open the timeline").click()
    page.locator(".step", has_text="Start").click()
    expect(page.locator("#step h2")).to_have_text("Step 0 · Start")
    app.start("signoff")
    expect(page.get_by_role("link", name="Review", exact=True)).to_have_count(2)
    expect(page.locator("#step h2")).to_have_text("Step 0 · Start")


def test_a_run_that_was_cut_off_is_settled_in_the_browser(page, dashboard, app):
    (app.folder / "timetravel.toml").write_text("stop_grace = 0.1")
    (app.folder / "hang").touch()
    app.start("approval")
    enter(page, dashboard, app)
    page.goto(f"{dashboard.url}/reviews/1/")
    page.get_by_role("radio", name="Yes").check()
    press(page, "Send answer and resume")
    wait_for(app.payments)
    press(page, "Cancel the run")
    page.get_by_role("radio", name="It took effect").check()
    page.get_by_label("How did you check?").fill("It is on the statement")
    press(page, "Settle the run")
    expect(page.locator("#outcome")).to_contain_text("admin found that it took effect")
    assert (len(app.payments()), dashboard.open_reviews()) == (1, [])
