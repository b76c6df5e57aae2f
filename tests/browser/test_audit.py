from playwright.sync_api import expect

from tests.support.browsers import serious_violations, sign_in
from timetravel.audit.external_changes import notice_outside


def assert_usable(page, scheme="dark", width=390):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    assert serious_violations(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") == width


def downloaded(page, name, folder):
    with page.expect_download() as download:
        page.get_by_role("button", name=name).click()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_an_auditor_follows_an_outside_edit_and_takes_the_evidence_away(
    page, served_demo, tmp_path
):
    notice_outside()
    sign_in(page, served_demo.link_for("auditor"))
    page.get_by_role("link", name="Audit", exact=True).click()
    page.get_by_label("What happened").select_option("thread.edited_outside")
    expect(page.locator("#results")).not_to_contain_text("signed in")
    page.get_by_label("Thread ID").fill("score-2207")
    page.get_by_label("Thread ID").press("Enter")
    page.wait_for_url("**thread_id=score-2207**")
    assert_usable(page)
    extract = downloaded(page, "Export JSON Lines", tmp_path)
    assert "The extract is intact" in served_demo.run("audit", "verify", extract).stdout

    page.get_by_role("link", name="score-2207").first.click()
    expect(page.locator("#timeline")).to_contain_text("Edited outside the dashboard")
    page.get_by_role("link", name="Evidence").click()
    expect(page.get_by_label("Include the stored bytes")).to_be_disabled()
    assert_usable(page)
    bundle = downloaded(page, "Download the bundle", tmp_path)
    with page.context.expect_page() as opened:
        page.get_by_role("button", name="Open the report").click()
    expect(opened.value.locator("main")).to_contain_text("Edited outside the dashboard")
    assert_usable(opened.value)
    page.get_by_role("link", name="Verify the trail").click()
    page.get_by_role("button", name="Verify", exact=True).click()
    expect(page.get_by_label("Result")).to_contain_text("The seals hold")
    assert_usable(page, "light", 1280)

    page.context.clear_cookies()
    sign_in(page, served_demo.link_for("admin"))
    page.goto(f"{served_demo.url}/audit/import/")
    page.get_by_label("ZIP file").set_input_files(bundle)
    page.get_by_role("button", name="Verify and import").click()
    expect(page.locator("main")).to_contain_text("noticed an edit made outside the dashboard")
