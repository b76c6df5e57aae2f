"""An engineer sees that the loaded code is stale, and reloads it."""

from playwright.sync_api import expect

from tests.browser.test_experiments import require_usable
from tests.support.browsers import sign_in
from tests.support.dashboards import wait_for

AGENT = """
from langgraph.graph import START, StateGraph
graph = StateGraph(dict).add_node("greet", lambda state: state).add_edge(START, "greet").compile()
"""


def test_stale_code_is_shown_and_reloaded_from_the_set_up_page(page, dashboard, app):
    agent = dashboard.folder / "agent.py"
    agent.write_text(AGENT)
    dashboard.serve(app.address, "--graph", "shop=agent.py:graph")
    sign_in(page, dashboard.link_for("engineer"))
    notice, patient = page.locator("#code-notice"), {"timeout": 90_000}

    def edit_and_open(text):
        agent.write_text(text)
        wait_for(lambda: dashboard.api("graphs/")[1]["results"][0]["stale"])
        page.goto(f"{dashboard.url}/graphs/shop/setup/")

    wait_for(lambda: dashboard.api("graphs/")[1]["results"][0]["code"])
    edit_and_open(AGENT + "import no_such_package\n")
    expect(notice).to_contain_text("agent.py has changed")
    notice.get_by_role("button", name="Reload the graphs").dblclick()
    expect(notice).to_contain_text("left the loaded code in place", **patient)
    expect(notice).to_contain_text("no_such_package")
    require_usable(page)

    edit_and_open(AGENT.replace("greet", "welcome"))
    notice.get_by_role("button", name="Reload the graphs").click()
    expect(notice).to_contain_text("being reloaded")
    expect(notice).to_have_count(0, **patient)
    expect(page.locator("#nodes")).to_contain_text("welcome")
    assert dashboard.api("graphs/")[1]["results"][0]["levels"][""]["nodes"] == ["welcome"]
    assert dashboard.api("graphs/reload/", {}) == (202, {"reloading": True})
