"""The list of threads as it fills, and the way from it to what went wrong."""

from playwright.sync_api import expect

from tests.support.browsers import serious_violations, sign_in
from tests.support.dashboards import wait_for
from tests.threads import agents

UUID = "5b0c1f9e-2a4d-4c1b-9f6e-0d8a7b3c2e11"


def test_the_list_follows_without_moving_and_leads_to_a_failed_tool(page, dashboard, app):
    graph = agents.agent()
    app.invoke(graph, UUID, agents.say("A hotel in Oslo"))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.clock.install()
    sign_in(page, dashboard.serve(app.address).link)
    wait_for(lambda: dashboard.api("threads/?status=done")[1]["results"])
    page.goto(f"{dashboard.url}/threads/")
    titles, newer = page.locator("tbody .whole"), page.locator("#newer")

    def after(thread_id, text, status):
        """Say something, and let the page poll once the archive has all that followed."""
        app.invoke(graph, thread_id, agents.say(text))
        wait_for(
            lambda: dashboard.api(f"threads/?thread_id={thread_id}&status={status}")[1]["results"]
        )
        page.clock.run_for(5000)

    page.get_by_role("button", name=UUID).click()
    expect(page.locator(".copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == UUID

    page.get_by_text("More filters").click()
    page.get_by_label("Node").fill("half a wo")
    page.mouse.move(0, 0)
    after("second", "A hotel in Rome", "done")
    expect(titles).to_have_text(["A hotel in Rome", "A hotel in Oslo"])
    expect(page.get_by_label("Node")).to_have_value("half a wo")
    expect(page.get_by_label("Node")).to_be_focused()
    page.get_by_label("Node").fill("")

    titles.last.hover()
    after("third", "My kettle is dented", "interrupted")
    expect(newer).to_be_visible()
    expect(titles).to_have_count(2)
    newer.click()
    expect(page.locator("tbody tr").first).to_contain_text("credit(account A-1, cents 900)")
    expect(newer).to_be_hidden()
    assert serious_violations(page) == []

    page.get_by_label("Finding").select_option(label="A tool failed")
    expect(titles).to_have_text(["A hotel in Oslo"])
    titles.click()
    expect(page.locator("#step h2")).to_contain_text("find_hotel failed")
    expect(page.locator(".step[aria-current]")).to_contain_text("supplier 47112 timed out")
    expect(page.locator("#steps")).not_to_contain_text("Middleware")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".step[aria-current]")).to_contain_text("calls find_hotel(city Oslo")
    page.get_by_label("Show every checkpoint").check()
    expect(page.locator("#steps")).to_contain_text("HumanInTheLoopMiddleware.after_model")
    page.get_by_label("Show every checkpoint").uncheck()
    expect(page.locator("#steps")).not_to_contain_text("Middleware")
