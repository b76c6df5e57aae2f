"""A reviewer, in Chromium and against the real server, sees a failed approval through."""

import re
import signal

import pytest
from playwright.sync_api import expect

from tests.runs.recovery.conftest import AGENTS, Owner, opening
from tests.support.apps import REPOSITORY
from tests.support.browsers import serious_violations, sign_in
from tests.support.dashboards import wait_for

EVERY = [*AGENTS, "deep", "question", "gated"]


class Tour:
    def __init__(self, page, dashboard, app, name):
        self.page, self.dashboard, self.app, self.name = page, dashboard, app, name
        self.owner = Owner(app, name)
        self.owner.invoke(opening(name))
        self.is_agent = "messages" in opening(name)
        self.step = "wire" if self.is_agent else "pay"
        dashboard.env["PYTHONPATH"] = str(REPOSITORY)
        (app.folder / "timetravel.toml").write_text("lease = 4\n")
        self.serve()

    def serve(self):
        self.dashboard.serve(self.app.address, "--graph", f"tests.runs.recovery.agents:{self.name}")
        sign_in(self.page, self.dashboard.link_for("reviewer"))

    def press(self, name):
        self.page.get_by_role("button", name=name).click()

    def open_from_queue(self, marked=""):
        self.page.goto(f"{self.dashboard.url}/reviews/")
        expect(self.page.locator("#review-1")).to_contain_text(marked)
        expect(self.page.locator("#waiting-count")).to_have_text("1")
        self.page.locator("#open-1").click()

    def approve(self, trouble):
        wait_for(lambda: self.dashboard.api("graphs/")[1]["results"][0]["state"] == "ready")
        (self.app.folder / trouble).touch()
        self.open_from_queue()
        if self.name != "gated":
            self.page.locator("#decision .choice input").first.check()
        self.press(re.compile("and resume"))
        expect(self.page.locator("#run-status")).to_be_visible()
        if trouble == "hang":
            wait_for(lambda: self.owner.wired and (self.app.folder / "pid").exists())

    def open_what_is_left(self):
        self.open_from_queue("needs attention")
        if "/recover/" not in self.page.url:  # its question can also be answered again
            self.page.get_by_role("link", name="Try again, give a result or end it").click()

    def send(self, button, heading):
        self.page.get_by_label("Reason").fill("Spoke to the bank")
        self.page.get_by_role("button", name=button).dblclick()
        expect(self.page.locator("#outcome h2")).to_contain_text(heading)
        expect(self.page.locator("#waiting-count")).to_have_text("")
        assert self.owner.state.next == ()


@pytest.mark.parametrize("name", EVERY)
def test_a_step_raises_and_the_reviewer_tries_it_again(page, dashboard, app, name):
    tour = Tour(page, dashboard, app, name)
    tour.approve("fail")
    expect(page.locator("#outcome h2")).to_have_text("The run failed")
    expect(page.locator("#decided")).not_to_contain_text("Executed")
    (app.folder / "fail").unlink()
    tour.open_what_is_left()
    expect(page.locator(".work h2")).to_have_text(re.compile(rf"{tour.step}\s+raised an error"))
    expect(page.locator(".work")).to_contain_text("the bank is down")
    expect(page.locator(".work textarea")).to_be_hidden()
    assert serious_violations(page) == []

    page.get_by_text("Give its result").click()
    page.locator(".work textarea").fill("Ref 77")
    page.get_by_text("Try it again", exact=True).click()
    page.get_by_label("Reason").fill("Spoke to the bank")
    tour.press("Go on")
    expect(page.locator("#error")).to_contain_text("did not choose to give it")
    expect(page.locator(".work textarea")).to_have_value("Ref 77")
    page.locator(".work textarea").fill("")
    tour.send("Go on", "finished")
    page.goto(f"{dashboard.url}/threads/1/recover/")
    expect(page.locator("#dealt-with")).to_contain_text("Nothing is left to do")
    assert tour.owner.wired == ["wired 150"] and len(set(app.payments())) == len(app.payments())


@pytest.mark.parametrize("name", EVERY)
def test_the_server_is_killed_in_a_step_and_the_reviewer_gives_its_result(
    page, dashboard, app, name
):
    tour = Tour(page, dashboard, app, name)
    tour.approve("hang")
    page.goto("about:blank")
    tour.owner.wait_for_siblings()
    dashboard.stop(signal.SIGKILL)
    tour.serve()
    (app.folder / "hang").unlink()
    tour.open_what_is_left()
    expect(page.locator(".work h2")).to_have_text(re.compile(rf"{tour.step}\s+was cut off"))
    page.get_by_text("It took effect").click()
    page.get_by_label("How did you check?").fill("It is on the statement")
    tour.press("Settle the run")
    expect(page.get_by_label("Give its result")).to_be_checked()
    page.locator(".work textarea").fill("Ref 77" if tour.is_agent else '{"reference": "Ref 77"}')
    tour.send("Go on", "finished")
    page.get_by_role("link", name="Open the receipt").click()
    expect(page.locator("#history")).to_contain_text(re.compile("given by hand.*Ref 77", re.S))
    expect(page.locator("#decided")).not_to_contain_text("Executed")
    assert tour.owner.wired == ["wired 150"] and "Ref 77" in str(tour.owner.state.values)


@pytest.mark.parametrize("name", EVERY)
def test_a_run_is_cancelled_between_steps_and_the_reviewer_ends_it(page, dashboard, app, name):
    tour = Tour(page, dashboard, app, name)
    tour.approve("hang")
    tour.press("Cancel the run")
    expect(page.locator("#outcome h2")).to_contain_text("Stopping at the next step")
    for _ in range(3):  # the page asks less often than the worker does
        page.wait_for_event("response")
    (app.folder / "hang").unlink()
    expect(page.locator("#outcome h2")).to_have_text("The run was stopped")
    tour.open_what_is_left()
    expect(page.locator(".work h2")).to_contain_text("has not started")
    tour.send("End the run", "The run is ended")
    if tour.is_agent:
        answer = tour.owner.invoke({"messages": [("user", "And now?")]})["messages"][-1]
        assert "Mailed" in answer.text
    assert tour.owner.wired == ["wired 150"]
