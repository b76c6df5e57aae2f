"""Setting a graph up, from the pages at which people are stopped."""

from decimal import Decimal

from playwright.sync_api import expect

from tests.browser.test_experiments import require_usable
from tests.runs.graphs import graphs
from tests.support.apps import REPOSITORY
from tests.support.browsers import sign_in
from tests.support.dashboards import wait_for


def serve(dashboard, app, name):
    dashboard.env["PYTHONPATH"] = str(REPOSITORY)
    app.invoke(getattr(graphs, name), "t-1", {"amount": Decimal(50)})
    return dashboard.serve(app.address, "--graph", f"tests.runs.graphs.graphs:{name}")


def test_a_held_replay_leads_to_the_set_up_and_back(page, dashboard, app):
    serve(dashboard, app, "shop")
    page.set_default_timeout(60_000)
    sign_in(page, dashboard.link_for("engineer"))
    (thread,) = wait_for(lambda: dashboard.api("threads/")[1]["results"])
    wait_for(lambda: dashboard.api("graphs/")[1]["results"][0]["state"] == "ready")
    steps = dashboard.api(f"threads/{thread['id']}/checkpoints/")[1]["results"]
    start = next(step["id"] for step in steps if step["next"] == ["price"])
    page.goto(f"{dashboard.url}/threads/{thread['id']}/fork/?checkpoint={start}&replay")
    expect(page.locator("#preview")).to_contain_text("neither safe nor guarded: price, pay")
    page.get_by_role("button", name="Start the replay").click()
    expect(page.locator(".blocked")).to_contain_text("May experiments run price?", timeout=60_000)
    require_usable(page)

    page.get_by_role("link", name="Answer for all of them").click()
    page.get_by_role("group", name="price").get_by_label("Safe").check()
    page.get_by_role("group", name="pay").get_by_label("Guarded").check()
    require_usable(page)
    page.get_by_role("button", name="Save and go back").dblclick()
    expect(page.locator("#experiment")).to_contain_text("price has been classified as safe")
    page.go_back()
    page.reload()
    expect(page.get_by_role("group", name="pay").get_by_label("Guarded")).to_be_checked()
    page.get_by_role("link", name="Go back").click()
    page.get_by_role("button", name="Continue").click()
    expect(page.locator("h1")).to_contain_text("done", timeout=60_000)
    assert app.payments() == ["paid 50"]


def test_a_review_says_that_its_context_is_missing_until_a_default_is_accepted(
    page, dashboard, app
):
    (review,) = serve(dashboard, app, "careful").open_reviews()
    sign_in(page, dashboard.link_for("admin"))
    page.goto(f"{dashboard.url}/reviews/{review['id']}/")
    expect(page.locator("#decision")).to_contain_text("This run cannot be resumed yet.")
    require_usable(page)
    page.locator("#decision").get_by_role("link", name="Set up the graph").click()
    page.get_by_label("The default is right").check()
    page.get_by_role("button", name="Save and go back").click()
    expect(page.locator("main")).to_contain_text("Saved 1 answer about careful.")
    expect(page.locator("#decision")).not_to_contain_text("cannot be resumed")
