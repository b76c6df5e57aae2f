"""The thread page while its thread goes on: it stays put, follows on request, and keeps a note."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import test_reviews
from tests.browser.test_reviews import send
from tests.support.browsers import serious_violations, sign_in
from tests.threads.logs.lines import jsonl, load
from timetravel.archive.erasure import erase_thread
from timetravel.audit.events import SHELL
from timetravel.models import Complaint, Note, Thread

office = test_reviews.office


class Watched:
    """A paused thread that is open in the browser, and to which the application adds steps."""

    def __init__(self, page, office, thread_id):
        self.page, self.office, self.thread_id = page, office, thread_id
        office.app.start("transfer", thread_id)
        self.thread = Thread.objects.get(pk=office.reviews(thread_id)[0]["thread"])
        self.url = office.dashboard.url + self.thread.get_absolute_url()
        self.heading, self.added = page.locator("#step h2").first, 0
        page.goto(self.url)

    def add_steps(self, count):
        app = self.office.app
        for _ in range(count):
            self.added += 1
            change = {"note": f"change {self.added}"}
            app.graph("transfer").update_state(app.config(self.thread_id), change)

    def expect_step(self, number):
        expect(self.heading).to_contain_text(f"Step {number} ·")


@pytest.fixture
def watched(page, office, request):
    sign_in(page, office.dashboard.link_for("admin"))
    return Watched(page, office, request.node.name[5:30])


def test_a_page_follows_through_tabs_and_a_note_stays_on_its_step(page, watched):
    page.locator("#tab-state").click()
    expect(page.locator("#tab-state")).to_have_attribute("aria-current", "page")
    watched.add_steps(1)
    watched.expect_step(2)

    note = page.get_by_label("A new note")
    note.fill("Seen at two")
    begun = Thread.objects.get(pk=watched.thread.pk).head_id
    watched.add_steps(3)
    expect(page.locator("#follow")).to_have_text("↓ 3 newer steps")
    watched.expect_step(2)
    expect(note).to_be_focused()
    page.locator("#follow").click()
    watched.expect_step(5)
    watched.add_steps(1)
    watched.expect_step(6)

    page.get_by_label("Complaint reference").fill("CASE-1")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("CASE-1")
    expect(note).to_have_value("Seen at two")
    assert (Note.objects.count(), Complaint.objects.count(), serious_violations(page)) == (0, 1, [])
    page.get_by_role("button", name="Add to step 2, where you began it").dblclick()
    expect(page.locator("#notes")).to_contain_text("on step 2")
    expect(note).to_have_value("")
    assert Note.objects.get().checkpoint_id == begun

    page.get_by_role("link", name="Correct or withdraw").click()
    page.get_by_label("The note").fill("Seen at step two")
    assert serious_violations(page) == []
    send(page, "Save the correction")
    expect(page.locator("#notes")).to_contain_text(re.compile("corrected.*at step two", re.S))


def test_a_poll_leaves_a_traceback_the_focus_the_selection_and_the_scroll_alone(page, watched):
    line = {"thread_id": watched.thread_id, "level": "ERROR", "message": "It broke"}
    load(jsonl(line | {"traceback": "Traceback (most recent call last):\n" + "  deep\n" * 60}))
    page.goto(f"{watched.url}?tab=logs")
    page.locator("#step summary").first.click()
    traceback = page.locator("#step details pre").first
    traceback.select_text()
    state = "[scrollY, getSelection().toString(), document.activeElement.tagName]"
    page.evaluate("scrollTo(0, 120)")
    before = page.evaluate(state)
    assert before[0] == 120 and "deep" in before[1]
    watched.add_steps(1)
    expect(page.locator("#follow")).to_have_text("↓ 1 newer step")
    expect(traceback).to_be_visible()
    assert page.evaluate(state)[1:] == before[1:]
    assert page.evaluate("scrollY") >= 120  # the browser keeps what is in view in its place


def test_a_refused_note_leaves_the_tabs_working_and_a_removed_thread_says_so(page, watched):
    send(page, "Add to the thread")
    expect(page.locator("#notes .error")).to_contain_text("A note must be")
    page.locator("#tab-metadata").click()
    expect(page.locator("#tab-metadata")).to_have_attribute("aria-current", "page")
    assert page.reload().request.method == "GET"

    page.get_by_label("A new note").fill("Too late")
    erase_thread(actor=SHELL, thread=watched.thread, reason="Asked to")
    expect(page.get_by_text("This thread is gone.")).to_be_visible()
    expect(page.locator(".draft dd")).to_have_text("Too late")
    assert watched.thread_id not in page.content()
    assert page.evaluate("JSON.stringify(sessionStorage).includes('Too late')") is False


def test_steps_are_reached_by_keyboard_and_on_a_phone_and_blame_returns(page, watched):
    jump = page.get_by_label("Jump to a step")
    jump.focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    expect(jump).to_have_value("before:assess")
    assert "checkpoint" not in page.url
    page.keyboard.press("Enter")
    watched.expect_step(0)
    expect(jump).to_be_focused()

    page.goto(f"{watched.url}?tab=blame&field=amount")
    page.locator("#tab-blame").click()
    expect(page.locator(".ledger")).to_be_visible()

    page.set_viewport_size({"width": 390, "height": 640})
    page.locator(".step").first.click()
    expect(page.locator("#step .tabs")).to_be_in_viewport()
    page.get_by_role("link", name="↑ Timeline").click()
    expect(page.locator("#steps")).to_be_in_viewport()
