"""From the demo complaint's order number to its cause."""

import re

from playwright.sync_api import expect

from tests.support.browsers import serious_violations, sign_in


def test_an_order_number_leads_to_the_stale_look_up_in_three_actions(page, dashboard):
    sign_in(page, dashboard.serve(command="demo").link)
    page.keyboard.press("/")
    page.keyboard.type("ORD-1042\n")
    page.get_by_role("link", name="look_up_rate logged WARNING").click()
    step, heading = page.locator("#step"), page.locator("#step h2")
    expect(heading).to_have_text("Step 3 · look_up_rate")
    expect(step).to_contain_text("1.2710")
    expect(step.locator(".log-line", has_text="WARNING")).to_contain_text("linked exactly")
    expect(page.locator(".step[aria-current] .log", has_text="WARNING")).to_be_visible()

    page.get_by_label("A new note").fill("The rate was <b>three days</b> old")
    page.locator("#playback-note").click()
    page.keyboard.press("ArrowRight")
    expect(heading).to_have_text("Step 4 · calculate_refund")
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    expect(heading).to_have_text("Step 7 · draft_reply")
    page.get_by_label("Playback position").fill("0")
    expect(heading).to_have_text("Step 0 · Turn 1")
    page.get_by_label("Jump to a step").select_option("before:calculate_refund")
    expect(heading).to_have_text("Step 3 · look_up_rate")
    page.get_by_label("Complaint reference").fill("CASE-9")
    page.get_by_role("button", name="Add to this step").click()
    expect(page.locator("#notes")).to_contain_text("on step 3, look_up_rate")
    expect(page.locator("#notes")).to_contain_text("The rate was <b>three days</b> old")
    expect(page.locator("h1")).to_contain_text("complaint CASE-9 open")

    step.get_by_role("link", name="exchange_rate").click()
    expect(page.locator("#tab-blame")).to_have_attribute("aria-current", "page")
    page.get_by_label("Which log lines to show").select_option("error")
    expect(page.locator(".step .log")).to_have_count(0)
    page.get_by_label("Which log lines to show").select_option("")
    page.get_by_label("Find text in this thread").fill("228.78")
    page.keyboard.press("Enter")
    expect(heading).to_have_text("Step 4 · calculate_refund")
    for tab in ("changes", "conversation", "logs", "blame", "diagram"):
        page.locator(f"#tab-{tab}").click()
        expect(page.locator(f"#tab-{tab}")).to_have_attribute("aria-current", "page")
        assert (tab, serious_violations(page)) == (tab, [])
    page.goto(f"{dashboard.url}/threads/?q=refund&complaint=open")
    expect(page.locator("tbody tr")).to_have_text([re.compile("ticket-4821")])
    assert serious_violations(page) == []

    (thread,) = dashboard.api("threads/?q=ORD-1042")[1]["results"]
    base = f"threads/{thread['id']}"
    finding = next(
        f for f in dashboard.api(f"{base}/findings/")[1]["results"] if f["kind"] == "log"
    )
    changes = dashboard.api(f"{base}/diff/?checkpoint_id={finding['checkpoint_id']}")[1]["changes"]
    assert {"name": "exchange_rate", "kind": "added", "after": "1.2710"} in changes
    (by_log,) = dashboard.api("threads/?q=cached+3+days+ago")[1]["results"]
    assert by_log["match"]["checkpoint_id"] == finding["checkpoint_id"]
    (before,) = dashboard.api(f"{base}/find/?before=look_up_rate")[1]["results"]
    (warning,) = dashboard.api(f"{base}/logs/?level=warning")[1]["results"]
    assert (warning["checkpoint_id"], warning["link"]) == (before["checkpoint_id"], "exact")
    (note,) = dashboard.api(f"{base}/notes/")[1]["results"]
    assert (note["author"], note["checkpoint_id"]) == ("admin", finding["checkpoint_id"])
    assert dashboard.api(f"{base}/notes/", {"text": "x", "checkpoint_id": "nope"})[0] == 400
    marked = dashboard.api(f"{base}/complaint/", {"resolved": True})
    assert marked == (200, {"reference": "CASE-9", "resolved": True})
