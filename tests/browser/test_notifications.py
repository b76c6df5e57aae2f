from playwright.sync_api import expect

from tests.monitoring.notifications.receivers import SECRET, receiver
from tests.support.browsers import serious_violations, sign_in


def test_an_admin_tests_a_channel_sees_why_it_failed_and_sends_again(dashboard, page):
    with receiver() as hook:
        table = f'url = "{hook.url}"\nsecret_env = "HOOK_SECRET"\n'
        config = f"[delivery]\nattempts = 1\n[delivery.channels.pager]\n{table}"
        (dashboard.folder / "timetravel.toml").write_text(config)
        dashboard.env["HOOK_SECRET"] = SECRET
        hook.statuses = [503]
        sign_in(page, dashboard.serve().link_for("admin"))
        page.goto(f"{dashboard.url}/deliveries/")
        page.get_by_role("button", name="Send a test").click()
        messages = page.get_by_role("list", name="Messages")
        expect(messages).to_contain_text("It answered 503 Service Unavailable.")
        assert serious_violations(page) == []
        messages.get_by_role("button", name="Send again").click()
        expect(messages.locator(".status")).to_have_text("sent")
        assert hook.events()[1]["data"]["url"] == f"{dashboard.url}/deliveries/"
