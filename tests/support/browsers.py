"""The Chromium on the PATH, driven by Playwright. Its headless build needs much less CPU."""

import os
import shutil

import pytest
from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect, sync_playwright

from tests.support.archives import forget_connection
from tests.support.servers import program

expect.set_options(timeout=30_000)
# Rules that can only find something milder are not run, and only the findings leave the page.
_SERIOUS = """async () => {
  const mild = axe._audit.rules.filter(rule => ["minor", "moderate"].includes(rule.impact));
  const rules = Object.fromEntries(mild.map(rule => [rule.id, {enabled: false}]));
  const {violations} = await axe.run({rules, resultTypes: ["violations"], selectors: false});
  return violations
    .filter(found => ["serious", "critical"].includes(found.impact))
    .map(found => [found.id, found.nodes.slice(0, 3).map(node => node.html.slice(0, 120))]);
}"""


@pytest.fixture(scope="module")
def browser():
    path = (
        os.environ.get("CHROMIUM") or shutil.which("chromium-headless-shell") or program("chromium")
    )
    # Playwright keeps an event loop running in this thread, which Django mistakes for async code.
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
        chromium = playwright.chromium.launch(executable_path=path, args=flags)
        # Django keeps other connections while a loop runs, which would outlive their archive.
        forget_connection()
        yield chromium
        forget_connection()
        chromium.close()


@pytest.fixture
def page(browser):
    """A script or server error, a policy violation or a request to another host fails the test."""
    context, problems = browser.new_context(), []
    tab = context.new_page()
    tab.on("pageerror", lambda error: problems.append(str(error)))
    tab.on("response", lambda got: got.status >= 500 and problems.append(f"{got.status} {got.url}"))
    tab.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
    tab.on(
        "request",
        lambda sent: (
            sent.url.startswith(("http://127.0.0.1", "data:")) or problems.append(sent.url)
        ),
    )
    yield tab
    context.close()
    assert problems == []


def sign_in(page, link):
    """Open a one-time link, and press its button."""
    page.goto(link)
    with page.expect_navigation():
        page.get_by_role("button", name="Sign in as").click()


def serious_violations(page):
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    return [tuple(violation) for violation in page.evaluate(_SERIOUS)]
