"""Looking behind a thread's masks, and the masks coming back."""

from playwright.sync_api import expect

from tests.accounts.masking import planted
from tests.support.browsers import serious_violations, sign_in


def test_an_admin_reveals_with_a_reason_and_masks_again(page, dashboard, app):
    rules = f"[masking]\nfields = {planted.FIELDS}\npatterns = ['{planted.PATTERNS[0]}']\n"
    (dashboard.folder / "timetravel.toml").write_text(rules)
    planted.start(app, "t-1")
    dashboard.run("ingest", app.address)
    sign_in(page, dashboard.serve().link_for("admin"))
    page.goto(f"{dashboard.url}/threads/1/?tab=changes")
    expect(page.locator("#step")).to_contain_text("The masked value changed.")
    assert "HUSH" not in page.content()

    page.get_by_role("button", name="Reveal masked").click()
    page.keyboard.type("CASE-9")
    dashboard.api("threads/1/notes/", {"text": "A colleague's note"})
    expect(page.locator("#notes")).to_contain_text("A colleague's note")
    expect(page.get_by_label("Why do you need them?")).to_have_value("CASE-9")
    assert serious_violations(page) == []
    page.keyboard.press("Enter")
    expect(page.locator("#step")).to_contain_text("HUSHvault2")
    expect(page.locator("#revealed")).to_contain_text("Masked values are in view")

    page.get_by_role("button", name="Mask again").click()
    expect(page.get_by_role("button", name="Reveal masked")).to_be_visible()
    assert "HUSH" not in page.content()
