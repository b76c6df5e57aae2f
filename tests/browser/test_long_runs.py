"""Runs that take long, and steps that somebody else has, as a reviewer meets them."""

from langgraph.types import Command
from playwright.sync_api import expect

from tests.browser.test_smoke import enter, press
from tests.support.browsers import serious_violations
from tests.support.dashboards import wait_for
from timetravel.client import claim


def approve(page, dashboard):
    page.goto(f"{dashboard.url}/reviews/1/")
    page.get_by_role("radio", name="Yes").check()
    press(page, "Send answer and resume")


def test_an_overdue_run_is_found_from_the_queue_and_says_when_it_ran_twice(page, dashboard, app):
    (app.folder / "timetravel.toml").write_text("overdue_after = 1")
    (app.folder / "hang").touch()
    (asked,) = app.start("approval")["__interrupt__"]
    enter(page, dashboard, app)
    approve(page, dashboard)
    expect(page.locator("#overdue")).to_contain_text("It is left to finish")
    page.goto(f"{dashboard.url}/reviews/")
    page.get_by_role("link", name="Open the run").click()
    expect(page.get_by_role("button", name="Cancel the run")).to_be_visible()
    assert serious_violations(page) == []

    app.invoke("approval", "t-1", Command(resume={asked.id: "no"}))
    (app.folder / "hang").unlink()
    expect(page.locator("#ran-twice")).to_contain_text("confirm ran twice")
    page.get_by_role("link", name="Open the timeline").click()
    expect(page.get_by_text("A step was run by two parties").first).to_be_visible()


def test_a_step_that_the_application_was_cut_off_in_needs_a_confirmation(page, dashboard, app):
    (app.folder / "timetravel.toml").write_text("quiet_period = 0.1")
    app.start("approval")
    claim(app.graph("approval"), app.config("t-1")).__enter__()  # and its process dies
    enter(page, dashboard, app)
    approve(page, dashboard)
    expect(page.locator("#error")).to_contain_text("started by the application")
    assert (app.payments(), serious_violations(page)) == ([], [])
    page.get_by_label("I have checked").check()
    press(page, "Send answer and resume")
    expect(page.locator("#run-status")).to_have_text("succeeded")
    assert len(wait_for(app.payments)) == 1
