from playwright.sync_api import expect

from tests.browser.test_audit import assert_usable, downloaded
from tests.support.browsers import sign_in


def test_an_export_right_after_typing_is_of_that_thread(page, served_demo, tmp_path):
    sign_in(page, served_demo.link_for("auditor"))
    page.goto(f"{served_demo.url}/audit/")
    page.get_by_label("Thread ID").fill("no-such-thread")
    assert len(downloaded(page, "Export CSV", tmp_path).read_text().splitlines()) == 1
    expect(page.locator("#results")).to_contain_text("No entry matches")
    page.get_by_label("Thread ID").fill("")
    assert "audit-trail" in downloaded(page, "Export JSON Lines", tmp_path).name
    assert_usable(page)
