"""The docs' examples, the client, the commands and a browser, all against one served demo."""

import json
import re
import shlex
import subprocess
import sys
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from playwright.sync_api import expect

from tests.support.apps import REPOSITORY
from tests.support.browsers import serious_violations, sign_in
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.client import ApiError, Client
from timetravel.models import Run, Thread


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.S)
    assert found
    return found


def command(*arguments):
    call_command(*arguments, stdout=(printed := StringIO()), stderr=StringIO())
    return printed.getvalue()


@pytest.fixture
def client(served_demo):
    return Client(served_demo.url, served_demo.token)


def test_the_commands_print_what_the_docs_show(served_demo):
    for example in blocks("python.md", "console")[0].split("$ timetravel ")[1:]:
        line, *expected = example.splitlines()
        assert set(expected) <= set(command(*shlex.split(line)).splitlines())


@pytest.mark.parametrize("page", ["python.md", "live-threads.md"])
def test_the_examples_run_without_django(served_demo, page):
    code = "\n".join([*blocks(page, "python"), "import sys; assert 'django' not in sys.modules"])
    env = served_demo.env | {"TIMETRAVEL_URL": served_demo.url}
    env |= {"TIMETRAVEL_TOKEN": served_demo.token}
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr


def test_a_replay_is_compared_and_leaves_its_thread_alone(client):
    thread = client.thread("score-2207")
    step = next(found for found in client.history(thread) if found.next == ["weigh_features"])
    replay = client.replay(thread, step)
    assert client.wait(replay).result["path"] == ["weigh_features", "assign_tier"]
    changes = {change.name: change for change in client.diff(thread, after=replay).changes}
    assert (changes["threshold"].before, changes["threshold"].after) == (0.6, 0.7)
    assert client.history(replay)[-1].time > step.time
    assert client.thread(thread) == thread


def test_a_repeated_key_gets_the_first_run_and_a_stale_review_is_refused(client):
    review = [found for found in client.reviews() if found.node == "transfer_funds"][-1]
    change = {"memo": "checked"}
    first = client.edit(review.thread_id, change, reason="r", idempotency_key="once")
    assert client.wait(first).status == "succeeded"
    assert client.edit(review.thread_id, change, reason="r", idempotency_key="once") == first
    with pytest.raises(ApiError, match="edited while you were reviewing") as refusal:
        client.decide(review, reason="r")
    assert refusal.value.status == 409


def test_waiting_gives_up_on_a_run_that_nobody_takes(client):
    key = client.thread("score-2207").id
    run = Run.objects.create(kind="preview", live=False, thread_id=key, graph="not loaded")
    with pytest.raises(TimeoutError, match="still queued"):
        client.wait(run.pk, timeout=0)


def test_refusals_say_what_is_wrong(client, served_demo):
    viewer = Client(served_demo.url, create_token(actor=SHELL, name="looks", role="viewer"))
    head = client.state("score-2207").checkpoint_id
    for status, message, call in [
        (404, "No thread has the ID 'nope'", lambda: client.history("nope")),
        (404, "no such checkpoint", lambda: client.state("score-2207", "nope")),
        (403, "operator or admin", lambda: viewer.rollback("score-2207", head, reason="r")),
        (400, "Did you mean score", lambda: client.edit("score-2207", {"scor": 1}, reason="r")),
        (0, "a set has no JSON form", lambda: client.edit("score-2207", {"a": {1}}, reason="r")),
        (401, "token is wrong", lambda: Client(served_demo.url, "tt_wrong").reviews()),
        (404, "nothing at this address", lambda: Client(f"{served_demo.url}/x", "t").reviews()),
        (0, "url must be", lambda: Client("ftp://127.0.0.1", "t")),
        (0, "second approval", lambda: client.wait(None)),
    ]:
        with pytest.raises(ApiError, match=message) as refusal:
            call()
        assert refusal.value.status == status


def test_the_commands_explain_bad_input_and_print_json(served_demo):
    for message, line in [
        ("No thread has the ID", "diff nope"),
        ("is no checkpoint of this thread", "replay score-2207 before:nope"),
        ("takes NAME=VALUE", "fork score-2207 head --set score"),
        ("weights is not valid JSON", "fork score-2207 head --set weights={size:1}"),
        ("no experiment named", "diff score-2207 --experiment nope"),
        ("experiment failed: KeyError", "fork score-2207 0 --goto assign_tier"),
    ]:
        with pytest.raises(CommandError, match=message):
            command(*line.split())
    said = command("diff", "ticket-4809", "before:issue_refund", "before:draft_reply")
    assert '+ messages.3: ai "I am issuing the refund." ["pay_refund", {"order_id"' in said
    printed = command("fork", "score-2207", "before:assign_tier", "--set", "score=0.01", "--json")
    found = json.loads(printed)
    assert (found["status"], found["path"]) == ("done", ["assign_tier"])
    assert {"score", "tier"} <= set(found["changed_fields"])
    assert Thread.objects.get(thread_id=found["thread_id"]).experiment.name == "fork"


def confirm(page, button, reason):
    expect(page.locator("#preview")).to_contain_text("Runs")
    page.get_by_label("Reason").fill(reason)
    page.get_by_role("button", name=button).click()


def test_an_operator_redoes_the_last_answer_with_a_correction(page, served_demo, client):
    sign_in(page, served_demo.link_for("operator"))
    page.goto(f"{served_demo.url}/threads/{client.thread('ticket-4809').id}/")
    page.get_by_role("link", name="Redo the last answer").click()
    page.get_by_text("Also correct fields").click()
    page.get_by_label("reply", exact=True).fill("Your refund is on its way.")
    expect(page.locator("#preview")).to_contain_text("on its way")
    assert serious_violations(page) == []
    confirm(page, "Roll back", "It was too long")
    page.get_by_role("link", name="Continue the run").click()
    confirm(page, "Continue the run", "Send it again")
    expect(page.locator("#outcome")).to_contain_text("Your refund is on its way.")
    page.get_by_role("link", name="Open the timeline").click()
    expect(page.locator("#steps")).to_contain_text("operator rolled back: It was too long")
