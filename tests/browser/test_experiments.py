"""Forking and comparing in the demo."""

import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.apps import REPOSITORY
from tests.support.browsers import serious_violations, sign_in
from tests.support.servers import program


@pytest.fixture
def engineer(page, served_demo):
    sign_in(page, served_demo.link_for("engineer"))
    page.set_default_timeout(60_000)
    return page


def open_step(page, demo, thread_id, node):
    page.goto(f"{demo.url}/threads/?q={thread_id}")
    page.locator(".step", has=page.locator(".name", has_text=node)).first.click()
    expect(page.locator("#step h2")).to_contain_text(node)


def require_usable(page):
    for scheme, width in (("dark", 390), ("light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 900})
        assert serious_violations(page) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width


def store_bytes(demo):
    return {file.name: file.read_bytes() for file in demo.folder.glob("home/demo-store/*.sqlite")}


def test_the_complaint_forked_with_the_right_rate_gives_the_right_refund(engineer, served_demo):
    page, stored = engineer, store_bytes(served_demo)
    open_step(page, served_demo, "ticket-4821", "look_up_rate")
    page.get_by_role("link", name="Fork…").click()
    page.get_by_role("textbox", name="exchange_rate").fill("1.3420")
    expect(page.locator("#preview")).to_contain_text("1.3420")
    expect(page.locator("#preview")).to_contain_text("Runs next: calculate_refund")
    expect(page.locator("#preview")).to_contain_text("issue_refund guarded")
    page.get_by_label("Name", exact=True).fill("fresh rate")
    require_usable(page)
    page.get_by_role("button", name="Start the fork").click()

    expect(page.locator(".blocked")).to_contain_text("issue_refund is guarded, and has not run")
    require_usable(page)
    page.get_by_label("Give it a result").check()
    result = page.get_by_label("The fields that the node returns")
    expect(result).to_have_value("")
    expect(page.locator(".original")).to_contain_text("for other arguments")
    result.fill(page.locator(".original pre").inner_text().replace("228.78", "241.56"))
    page.get_by_role("button", name="Continue").click()
    expect(page.locator("h1")).to_contain_text("done")

    page.get_by_role("link", name="Compare with others").click()
    refund = page.locator("#final-state tr", has_text="refund_amount").locator("td")
    expect(refund).to_contain_text(["228.78", "241.56"])
    expect(page.locator("#conversations td").last).to_contain_text("We have sent $241.56")
    expect(page.locator("#outcomes")).to_contain_text("look_up_rate, and then take the same path")
    require_usable(page)

    page.get_by_role("link", name="ticket-4821").click()
    expect(page.locator(".offshoot")).to_contain_text("fresh rate done")
    require_usable(page)
    assert stored and store_bytes(served_demo) == stored


def test_variants_run_side_by_side_and_one_is_deleted(engineer, served_demo):
    page = engineer
    open_step(page, served_demo, "score-2198", "weigh_features")
    page.get_by_role("link", name="Fork…").click()
    page.get_by_role("textbox", name="threshold").fill("high")
    page.get_by_label("Name", exact=True).fill("strict")
    page.get_by_role("button", name="Add another variant").click()
    expect(page.locator("#error")).to_contain_text("threshold must be a number")
    page.get_by_role("textbox", name="threshold").fill("0.95")
    page.get_by_role("button", name="Add another variant").click()
    expect(page.locator("#variants")).to_contain_text("strict")
    page.get_by_role("combobox", name="Graph").select_option("crawl")
    expect(page.locator("#preview")).to_contain_text("would not run the pending node")
    page.get_by_role("combobox", name="Graph").select_option("scoring")
    expect(page.locator("#preview")).to_contain_text("Runs next: assign_tier")
    page.get_by_label("Down another route").check()
    page.get_by_role("combobox", name="Next node").select_option("load_policy")
    page.get_by_role("button", name="Start them all").click()

    expect(page.locator("#outcomes .status")).to_have_text(["done"] * 3)
    tier = page.locator("#final-state tr", has=page.get_by_text("tier", exact=True)).locator("td")
    expect(tier).to_have_text(["priority", "nurture", "the same"])
    expect(page.locator("#paths .extra")).to_have_count(3)

    page.get_by_role("link", name="Experiments").click()
    require_usable(page)
    compare = page.get_by_role("button", name="Compare selected")
    expect(compare).to_be_disabled()
    page.get_by_label("Compare strict").check()
    expect(compare).to_be_enabled()
    page.get_by_role("link", name="strict").click()
    page.get_by_role("button", name="Delete…").click()
    page.get_by_role("button", name="Delete the experiment").click()
    expect(page.locator(".offshoot")).to_have_count(1)


def test_a_replay_asks_its_question_in_place(engineer, served_demo):
    page, queue = engineer, served_demo.open_reviews()
    open_step(page, served_demo, "ticket-4833", "track_parcel")
    page.get_by_role("link", name="Replay…").click()
    page.get_by_role("button", name="Start the replay").click()
    page.get_by_label("give store credit").check()
    assert served_demo.open_reviews() == queue
    page.get_by_role("button", name="Continue").click()
    expect(page.locator("#conversations")).to_contain_text("so we will give store credit")


def test_the_manuals_examples_print_what_it_says(served_demo):
    program("curl"), program("jq")
    manual = (REPOSITORY / "docs/experiments.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", manual, re.S))
    env = os.environ | {"URL": served_demo.url, "TOKEN": served_demo.token}
    done = subprocess.run(
        ["bash", "-ec", script], env=env, capture_output=True, text=True, timeout=300
    )
    assert (done.stdout.splitlines(), done.stderr) == (re.findall(r"^# (.*)", script, re.M), "")
