"""Nothing typed is lost or misapplied, nothing is sent twice, and no page is a dead end."""

from decimal import Decimal

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from tests.browser import test_reviews
from tests.browser.test_reviews import finish, pick, send
from tests.reviews import shapes
from tests.support.browsers import serious_violations, sign_in
from timetravel.models import Comment, Decision, Hold, SignInLink

office = test_reviews.office
DRAFT = "This is your draft"


@pytest.fixture
def page(page, office):
    sign_in(page, office.dashboard.link_for("admin"))
    return page


def kept(page):
    return page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def open_transfer(page, office, thread_id, amount="100.00"):
    office.app.start("transfer", thread_id, amount=Decimal(amount))
    office.open(page, thread_id)


def decisions(thread_id):
    return Decision.objects.filter(review__thread__thread_id=thread_id)


def test_a_draft_survives_the_timeline_back_and_saving_edits_and_ends_when_sent(page, office):
    office.app.start("transfer", "another")
    open_transfer(page, office, "kept")
    page.get_by_label("amount").fill("70.00")
    page.get_by_label("Reason").fill("Rang the customer")
    page.get_by_role("link", name="Open the timeline").click()
    page.go_back()
    expect(page.get_by_label("amount")).to_have_value("70.00")
    expect(page.locator("#preview")).to_contain_text("70.00")
    expect(page.locator(".draft")).to_contain_text(DRAFT)
    assert serious_violations(page) == []

    office.open(page, "another")
    expect(page.get_by_label("Reason")).to_have_value("")
    page.get_by_label("Reason").fill("Not wanted")
    page.reload()
    with page.expect_navigation():
        send(page, "Discard the draft")
    expect(page.get_by_label("Reason")).to_have_value("")

    office.open(page, "kept")
    finish(page, "Only save edits")
    office.open(page, "kept")
    expect(page.get_by_label("Reason")).to_have_value("Rang the customer")
    expect(page.locator(".touched")).to_have_count(0)
    finish(page, "Approve and resume")
    assert "Rang" not in kept(page)
    assert "Decimal('70.00')" in office.app.payments()


def test_added_rows_come_back_and_secrets_do_not(page, office):
    mail = ("mail", {"to": ["a@x.example"], "text": "Hi"})
    office.app.invoke(shapes.batched, "rows", shapes.asking(mail))
    office.open(page, "rows")
    pick(page, "Edit")
    page.locator(".call-form").get_by_role("button", name="Add an item").click()
    page.keyboard.type("b@x.example")
    page.get_by_label("text", exact=True).fill("Your password: hunter2")
    page.get_by_label("Reason").fill("See postgresql://ann:hunter2@db/shop")
    assert "b@x.example" in kept(page) and "hunter2" not in kept(page)
    page.reload()
    expect(page.locator(".draft")).to_contain_text("enter again: text, Reason")
    finish(page)
    assert "['a@x.example', 'b@x.example']" in office.received("rows")[0]

    page.goto(f"{office.dashboard.url}/account/")
    page.locator("[type=password]").first.fill("hunter2")
    page.goto(f"{office.dashboard.url}/sources/")
    page.locator("[name=address]:visible").fill("host=db user=ann hunter2")
    assert "hunter2" not in kept(page)


def test_a_draft_is_set_aside_once_a_first_approver_has_corrected_the_review(page, office, browser):
    open_transfer(page, office, "overtaken", "9000.00")
    page.get_by_label("amount").fill("8000.00")
    with browser.new_context() as context:
        sign_in(other := context.new_page(), office.dashboard.link_for("reviewer"))
        office.open(other, "overtaken")
        expect(other.get_by_label("amount")).to_have_value("9000.00")
        send(other, "Take over")
        expect(other.locator("#claimant")).to_contain_text("You are working")
        other.get_by_label("amount").fill("6000.00")
        send(other, "Give the first approval")
        expect(other.locator("#first-approval")).to_be_visible()
    page.reload()
    expect(page.locator(".draft")).to_contain_text("was not put back")
    expect(page.locator(".draft dd")).to_have_text(["8000.00"])
    expect(page.get_by_label("amount")).to_have_value("6000.00")
    finish(page, "Give the second approval")
    assert "Decimal('6000.00')" in office.app.payments()


def test_signing_in_again_keeps_the_draft_and_sends_nothing_unasked(page, office):
    open_transfer(page, office, "expired")
    review = page.url
    page.get_by_label("Reason").fill("Half a thought")
    Session.objects.all().delete()
    send(page, "Approve and resume")
    expect(page.get_by_text("You were signed out, so nothing was sent")).to_be_visible()
    sign_in(page, f"{office.dashboard.link_for('admin')}?{page.url.partition('?')[2]}")
    expect(page).to_have_url(review)
    expect(page.get_by_label("Reason")).to_have_value("Half a thought")

    # With no poll, the page does not learn that another tab has signed in again.
    page.route(
        "**/*", lambda it: it.abort() if "hx-request" in it.request.headers else it.fallback()
    )
    sign_in(tab := page.context.new_page(), office.dashboard.link_for("admin"))
    send(page, "Approve and resume")
    expect(page.locator("#decision #refusal")).to_contain_text("out of date")
    expect(page.get_by_label("Reason")).to_have_value("Half a thought")
    assert not decisions("expired")

    page.unroute("**/*")
    Session.objects.all().delete()
    expect(page.locator("#signed-out")).to_be_visible()
    sign_in(tab, office.dashboard.link_for("admin"))
    expect(page.locator("#signed-out")).to_be_hidden()
    finish(page, "Approve and resume")
    assert decisions("expired").get().reason == "Half a thought"


def test_signing_out_or_in_as_somebody_else_ends_the_drafts_of_every_tab(page, office):
    open_transfer(page, office, "shared")
    page.get_by_label("Reason").fill("The admin's")
    with page.expect_navigation():
        sign_in(tab := page.context.new_page(), office.dashboard.link_for("reviewer"))
    expect(page.locator(".me")).to_have_text("reviewer")
    expect(page.get_by_label("Reason")).to_have_value("")

    page.get_by_label("Reason").fill("The reviewer's")
    tab.locator(".me").click()
    with page.expect_navigation():
        send(tab, "Sign out")
    assert "draft" not in kept(page)


def test_results_survive_reload_and_back_also_without_scripts(page, office, browser):
    office.app.start("transfer", "in-bulk", note="bulk")
    (review,) = office.reviews("in-bulk")
    with browser.new_context(java_script_enabled=False) as context:
        sign_in(plain := context.new_page(), office.dashboard.link_for("admin"))
        plain.goto(f"{office.dashboard.url}/reviews/?queue=bulk")
        plain.locator("td.pick input").check()
        send(plain, "Approve selected")
        plain.reload()
        plain.get_by_label("Reason").fill("All alike")
        send(plain, "Approve 1")
        plain.get_by_role("link", name="Back to the queue").click()
        for move in (plain.go_back, plain.reload):
            move()
            expect(plain.locator("h1")).to_have_text("1 of 1 decided")
    office.dashboard.outcome(decisions("in-bulk").get().run.pk)

    page.goto(f"{office.dashboard.url}/threads/{review['thread']}/evidence/")
    with page.expect_popup() as opened:
        send(page, "Open the report")
    expect(opened.value.get_by_text("Evidence report ·")).to_be_visible()
    opened.value.wait_for_url("**/evidence/")
    page.goto(f"{office.dashboard.url}/threads/{review['thread']}/erase/")
    page.locator("[name=reason]").fill("Asked to")
    page.locator("[name=confirm]").fill("ERASE")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Erased")
    page.locator(".me").click()
    page.wait_for_url("**/account/")
    for move in (page.go_back, page.reload):
        move()
        expect(page.locator("h1")).to_have_text("Erased")
    page.go_back()
    expect(page.get_by_text("You have erased that thread")).to_be_visible()


def test_a_refusal_appears_in_its_form_with_the_input(page, office):
    office.app.start("transfer", "held")
    page.goto(f"{office.dashboard.url}/threads/{office.reviews('held')[0]['thread']}/holds/")
    page.locator("[name=reason]").fill("A court asked")
    with page.expect_navigation():
        page.locator("main form .primary").dblclick()
    assert Hold.objects.count() == 1

    page.goto(f"{office.dashboard.url}/holds/")
    page.locator("button[popovertarget]").first.click()
    reason = page.locator("[popover] [name=reason]")
    reason.evaluate("box => box.removeAttribute('maxlength')")
    reason.fill("long " * 2000)
    page.locator("[popover] button:not([type])").click()
    expect(page.locator("[popover] #refusal")).to_be_visible()
    expect(reason).to_have_value("long " * 2000)
    expect(page).to_have_url(f"{office.dashboard.url}/holds/")


def test_a_double_click_acts_once_and_shows_its_result(page, office):
    open_transfer(page, office, "twice")
    page.get_by_text("Comment or assign").click()
    for count in (1, 2):  # the same words again are another comment
        page.get_by_label("A comment for colleagues").fill("Seen")
        page.get_by_role("button", name="Add the comment").dblclick()
        expect(page.locator(".comment")).to_have_count(count)
        expect(page.get_by_label("A comment for colleagues")).to_have_value("")
    assert (Comment.objects.count(), "Seen" in kept(page)) == (2, False)

    page.goto(f"{office.dashboard.url}/people/")
    page.locator("form.card [name=name]").fill("newcomer")
    page.locator("form.card .primary").dblclick()
    expect(page.locator("#secret")).to_be_visible()
    page.reload()
    expect(page.locator("h1")).to_contain_text("newcomer")
    expect(page.locator("#secret")).to_have_count(0)
    assert SignInLink.objects.filter(user__username="newcomer").count() == 1
