"""An operator at work on the demo's live threads."""

from playwright.sync_api import expect

from tests.support.browsers import serious_violations
from timetravel.models import Thread


def open_thread(page, served_demo, thread_id):
    page.goto(served_demo.link_for("operator"))
    page.goto(served_demo.url + Thread.objects.get(thread_id=thread_id).get_absolute_url())


def confirm(page, button, reason):
    expect(page.locator("#preview")).to_contain_text("Runs")
    page.get_by_label("Reason").fill(reason)
    assert serious_violations(page) == []
    page.get_by_role("button", name=button).click()


def test_a_step_is_rolled_back_with_an_edit_and_run_again(page, served_demo):
    open_thread(page, served_demo, "score-2198")
    page.locator("#steps a.step", has_text="weigh_features").first.click()
    page.get_by_role("link", name="Roll back to here").click()
    page.get_by_text("Also correct fields").click()
    page.get_by_label("threshold", exact=True).fill("0.99")
    expect(page.locator("#preview")).to_contain_text("0.99")
    confirm(page, "Roll back", "The threshold was too low")
    expect(page.locator("#outcome")).to_contain_text("The thread is rolled back")
    page.get_by_role("link", name="Continue the run").click()
    confirm(page, "Continue the run", "Score it again")
    expect(page.locator("#outcome")).to_contain_text("nurture")
    assert serious_violations(page) == []
    page.get_by_role("link", name="Open the timeline").click()
    expect(page.locator("#steps")).to_contain_text("operator rolled back: The threshold was too")


def test_a_failed_step_is_retried(page, served_demo):
    open_thread(page, served_demo, "crawl-0093")
    assert serious_violations(page) == []
    page.get_by_role("link", name="Retry the failed step").click()
    expect(page.locator("#preview")).to_contain_text("Finished, and not run again")
    confirm(page, "Retry the failed step", "The site is back")
    expect(page.locator("#outcome")).to_contain_text("The run went on and finished")
