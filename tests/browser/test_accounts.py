"""Admins' pages and single sign-on, on one server."""

import pytest
import requests
from oidc_provider_mock import User, run_server_in_thread
from playwright.sync_api import expect

from tests.accounts.people import PASSWORD, roles_of, sources
from tests.support.browsers import serious_violations, sign_in
from timetravel.models import Token


@pytest.fixture(scope="module")
def server(module_dashboard):
    known = User(sub="u-1", claims={"preferred_username": "cy", "groups": ["payments"]})
    with run_server_in_thread(user_claims=[known]) as provider:
        (module_dashboard.folder / "timetravel.toml").write_text(
            f'[sign_in.oidc]\nissuer = "http://127.0.0.1:{provider.server_port}"\n'
            'client_id = "x"\nlabel = "Example ID"\n'
            'roles = [{group = "payments", role = "reviewer", source = "bank"}]'
        )
        module_dashboard.env["TIMETRAVEL_OIDC_SECRET"] = "hunter2"
        sources("bank", "shop")
        yield module_dashboard.serve()


def check_looks(page):
    for scheme, width in (("dark", 375), ("light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert (page.url, serious_violations(page)) == (page.url, [])
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_an_admin_invites_a_person_and_gives_a_role_on_one_source(page, server):
    sign_in(page, server.link_for("admin"))
    page.get_by_role("link", name="Admin", exact=True).click()
    page.get_by_label("Name").fill("bo")
    check_looks(page)
    page.get_by_role("button", name="Add", exact=True).click()
    link = page.get_by_label("The sign-in link").input_value()
    check_looks(page)
    page.get_by_role("group", name="shop").get_by_label("operator").check()
    page.get_by_role("button", name="Save roles").click()
    expect(page.get_by_text("The roles of bo are saved")).to_be_visible()
    assert roles_of("bo") == {("viewer", None), ("operator", "shop")}

    sign_in(page, link)
    for field in page.get_by_label("New password").all():
        field.fill(PASSWORD)
    page.get_by_role("button", name="Set password").click()
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Name").fill("bo")
    page.get_by_label("Password").fill(PASSWORD)
    check_looks(page)
    page.keyboard.press("Enter")
    expect(page.locator(".me")).to_have_text("bo")


def test_a_link_survives_a_reload_and_a_double_click_and_back_shows_no_error(page, server):
    page.goto(server.link_for("viewer"))
    page.reload()
    check_looks(page)
    page.get_by_role("button", name="Sign in as viewer").dblclick()
    expect(page.locator(".me")).to_have_text("viewer")
    page.go_back()
    expect(page.locator(".me")).to_have_text("viewer")


def test_a_token_is_copied_survives_a_reload_alone_and_is_revoked(page, server):
    sign_in(page, server.link_for("admin") + "?next=/tokens/")
    page.get_by_label("Name").fill("support-bot")
    page.get_by_label("All sources").check()
    page.get_by_label("Or a new source").fill("support")
    page.get_by_role("button", name="Make the token").click()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    headers = {"Authorization": f"Bearer {page.evaluate('navigator.clipboard.readText()')}"}
    check_looks(page)
    page.reload()
    assert Token.objects.filter(name="support-bot").count() == 1

    def push(source):
        body = {"source": source}
        return requests.post(f"{server.url}/api/v1/push/", json=body, headers=headers).status_code

    assert [push("support"), push("support"), push("bank"), push("other")] == [200, 200, 403, 403]
    page.get_by_role("button", name="Revoke… support-bot").click()
    page.get_by_role("button", name="Revoke the token").click()
    expect(page.get_by_text("support-bot is revoked")).to_be_visible()
    assert push("support") == 401


def test_single_sign_on_returns_to_the_page_that_was_asked_for(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        # The provider's own page links to a stylesheet elsewhere.
        page.route(lambda url: not url.startswith("http://127.0.0.1"), lambda route: route.abort())
        page.goto(f"{server.url}/account/")
        page.get_by_role("link", name="Continue with Example ID").click()
        page.get_by_role("button", name="u-1").click()
        expect(page.locator("main")).to_contain_text("reviewer on bank")
        assert page.url == f"{server.url}/account/"
    assert "hunter2" not in server.log.read_text()
