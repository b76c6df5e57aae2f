"""In Chromium, a live edit above the threshold waits for a colleague, and old tabs undo nothing."""

from decimal import Decimal

import pytest
from playwright.sync_api import expect

from tests.runs.live_actions import payments
from tests.support.browsers import serious_violations, sign_in
from tests.support.dashboards import wait_for
from timetravel.models import Run, Source, Thread

POLICIES = '[queues.big]\nnodes = ["approve"]\ntwo_approvals_when = "state.amount > 500"\n'


@pytest.fixture
def served(dashboard, app):
    (dashboard.folder / "timetravel.toml").write_text(POLICIES)
    app.invoke(payments.graph, "t-1", {"amount": Decimal("10"), "risk_score": 0.1})
    return dashboard.serve(app.address, f"--graph={payments.__name__}:graph")


def check_looks(page):
    for scheme, width in (("dark", 375), ("light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert serious_violations(page) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_colleague_gives_the_second_approval_of_a_live_edit(page, served):
    sign_in(page, served.link_for("operator", name="ann"))
    thread = served.url + Thread.objects.get().get_absolute_url()
    page.goto(f"{thread}operate/?action=edit")
    page.get_by_label("amount").fill("9000")
    expect(page.locator("#preview")).to_contain_text("This takes two people")
    page.get_by_label("Reason").fill("The invoice says so")
    page.get_by_role("button", name="Save to the live thread").click()
    expect(page.get_by_text("until a colleague approves this too")).to_be_visible()
    assert not Run.objects.filter(live=True).exists()

    sign_in(page, served.link_for("operator", name="bo"))
    page.goto(thread)
    check_looks(page)
    page.locator("#second-approval").get_by_role("link", name="Open it").click()
    page.reload()
    expect(page.locator(".question")).to_contain_text("9000")
    check_looks(page)
    page.get_by_label("Reason").fill("I checked the invoice")
    page.get_by_role("button", name="Give the second approval").dblclick()
    expect(page.get_by_text("The edit is saved")).to_be_visible()
    expect(page.locator("#asked")).to_contain_text("ann")
    page.go_back()
    expect(page.get_by_text("No action waits for a second approval")).to_be_visible()
    assert Run.objects.filter(live=True).count() == 1


def test_a_sources_form_in_an_old_tab_leaves_read_only_on(page, served):
    sign_in(page, served.link_for("admin"))
    old = page.context.new_page()
    for tab in (old, page):
        tab.goto(f"{served.url}/sources/")
        tab.get_by_text("Settings and removal").click()
    page.get_by_label("Read-only").check()
    page.get_by_role("button", name="Save settings").click()
    wait_for(lambda: Source.objects.get().read_only)
    expect(old.locator("h2 .status", has_text="read-only")).to_be_visible()
    old.get_by_label("Search its encrypted text").check()
    old.get_by_role("button", name="Save settings").click()
    expect(old.get_by_text("was changed elsewhere")).to_be_visible()
    assert Source.objects.values_list("read_only", "index_encrypted").get() == (True, True)
