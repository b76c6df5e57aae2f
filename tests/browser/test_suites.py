import json

from playwright.sync_api import expect

from tests.support.browsers import serious_violations, sign_in
from timetravel.models import Thread


def test_an_engineer_turns_the_complaint_into_a_suite_and_accepts_its_drift(served_demo, page):
    thread = Thread.objects.get(thread_id="ticket-4821")
    step = next(c for c in thread.checkpoint_set.all() if "calculate_refund" in c.summary["next"])
    sign_in(page, served_demo.link_for("engineer"))
    page.goto(f"{served_demo.url}{thread.get_absolute_url()}?checkpoint={step.checkpoint_id}")
    page.get_by_role("link", name="Save as a case…").click()
    page.get_by_label("Name", exact=True).fill("With the right rate")
    page.get_by_label("Suite").fill("rates")
    page.get_by_text("Give a field a wrong value").click()
    page.get_by_label("exchange_rate", exact=True).fill("1.3420")
    page.get_by_text("Fields to ignore, guarded calls and limits").click()
    page.get_by_label("Guarded calls take their recorded result").check()
    page.get_by_role("button", name="Add another expectation").click()
    expect(page.get_by_label("exchange_rate", exact=True)).to_have_value("1.3420")
    assert serious_violations(page) == []
    page.get_by_role("button", name="Save the case").click()
    expect(page.locator(".cases")).to_contain_text('If exchange_rate is "1.3420"')

    page.goto(f"{served_demo.url}/threads/?node=track_parcel")
    page.get_by_role("link", name="Build a suite from this search").click()
    page.get_by_label("Suite").fill("rates")
    page.get_by_label("Newest threads").fill("2")
    assert serious_violations(page) == []
    page.get_by_role("button", name="Save the cases").click()
    expect(page.locator(".cases tbody tr")).to_have_count(3)
    assert serious_violations(page) == []

    page.get_by_role("button", name="Run against today's code").click()
    expect(page.locator("#tally")).to_have_text("2 passed, 1 drifted", timeout=120_000)
    assert serious_violations(page) == []
    page.get_by_role("link", name="With the right rate").click()
    expect(page.locator("ins").filter(has_text="241.56").first).to_be_visible()
    assert serious_violations(page) == []
    page.get_by_role("button", name="Accept the new result").click()
    page.get_by_role("button", name="Run again").click()
    expect(page.locator("#tally")).to_have_text("3 passed", timeout=120_000)

    page.get_by_role("link", name="rates").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Export").click()
    assert len(json.loads(download.value.path().read_bytes())["cases"]) == 3
