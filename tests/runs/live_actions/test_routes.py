"""The pages and REST routes of live actions, singly and in bulk."""

import datetime as dt
import html
import re

import pytest
from django.test import Client
from django.utils import timezone
from langchain_core.messages import HumanMessage

from tests.runs.live_actions.conftest import TRANSFER
from tests.support.api import Api
from tests.support.pages import compact, hidden_inputs
from tests.support.reviews import signed_in
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.formats.values import MASK
from timetravel.models import Run, Source
from timetravel.models.runs import Lease
from timetravel.runs.finish import clear_previews
from timetravel.runs.live_actions.actions import errors_at_head
from timetravel.runs.live_actions.preconditions import Position

SECRET = "hunter2-planted"


def link(reply, label):
    return html.unescape(re.search(rf'href="([^"]+)">{label}', compact(reply))[1])


def previewed(live, client, form, **data):
    address = html.unescape(re.search(r'hx-post="([^"]+/preview/[^"]*)"', form.text)[1])
    waiting = client.post(address, hidden_inputs(form) | data)
    live.reviews.drain()
    return client.get(re.search(r'hx-get="([^"]+)"', waiting.text)[1]).text


def test_a_failed_thread_is_retried_from_its_page_and_a_second_click_runs_nothing(live):
    thread, client = live.start("siblings", fail=True), signed_in("operator")
    assert "Retry the failed step" not in signed_in("reviewer").get(thread.get_absolute_url()).text
    address = link(client.get(thread.get_absolute_url()), "Retry the failed step")
    form, rows = client.get(address), live.app.rows()
    assert "the bank is down" in form.text
    assert "not run again: <strong>email</strong>" in previewed(live, client, form)
    assert live.app.rows() == rows
    assert "Give a reason" in client.post(address, hidden_inputs(form)).text
    first, second = (
        client.post(address, hidden_inputs(form) | {"reason": "back up"}) for _ in "12"
    )
    live.reviews.drain()
    assert (first.url, len(live.app.payments())) == (second.url, 1)
    outcome = client.get(first.url).text
    assert "The run went on and finished" in outcome
    assert "Ran: <strong>charge → close</strong>" in outcome
    timeline = compact(client.get(thread.get_absolute_url()))
    assert "<strong>operator</strong> retried: back up" in timeline


def test_a_queued_run_says_when_no_worker_can_take_it(live):
    thread, client = live.start("siblings", fail=True), signed_in("operator")
    address = link(client.get(thread.get_absolute_url()), "Retry the failed step")
    page = client.post(address, hidden_inputs(client.get(address)) | {"reason": "back up"}).url
    assert "No worker" not in client.get(page).text
    now, later = timezone.now(), timezone.now() + dt.timedelta(minutes=5)
    for queue, problem in (("ingest", "serves the queue runs"), ("runs", "has loaded the graph")):
        details = {"name": queue, "queues": [queue]}
        Lease.objects.create(name=f"process:{queue}", since=now, until=later, details=details)
        assert f"No worker {problem}" in client.get(page).text


def test_a_form_for_a_thread_that_has_moved_is_refused_and_keeps_what_was_typed(live):
    thread, client = live.start("payout"), signed_in("operator")
    address = link(client.get(thread.get_absolute_url()), "Edit the live state")
    form = client.get(address)
    live.invoke(TRANSFER)
    reply = client.post(
        address, hidden_inputs(form) | {"edits.note": "<b>typed</b>", "reason": "why"}
    )
    assert (reply.status_code, Run.objects.count()) == (409, 0)
    assert "&lt;b&gt;typed&lt;/b&gt;" in reply.text
    assert "changed since it was previewed" in reply.text


@pytest.mark.slow
def test_redoing_the_last_answer_leads_to_the_step_before_it_and_then_to_continuing(live):
    thread = live.start("chat", {"messages": [HumanMessage("Hello")]})
    client = signed_in("operator")
    address = link(client.get(thread.get_absolute_url()), "Redo the last answer")
    assert live.before("reply") in address
    form = client.get(address)
    assert "answer 1" in previewed(live, client, form)
    outcome = client.post(address, hidden_inputs(form) | {"reason": "it was wrong"}).url
    live.reviews.drain()
    address = link(client.get(outcome), "Continue the run")
    client.post(address, hidden_inputs(client.get(address)) | {"reason": "redo"})
    live.reviews.drain()
    assert live.state.values["messages"][-1].content == "answer 2"


def test_a_button_that_cannot_be_used_says_why(live):
    thread = live.start("payout", fail=True)
    Source.objects.update(read_only=True)
    client = signed_in("operator")
    assert (
        'disabled title="The source bank is read-only."'
        in client.get(f"/threads/{thread.pk}/").text
    )
    assert 'id="blocked"' in client.get(f"/threads/{thread.pk}/operate/?action=retry").text
    assert client.get(f"/threads/{thread.pk}/operate/?action=explode").status_code == 400


@pytest.mark.slow
def test_no_page_or_reply_shows_a_secret_that_an_edit_carried_along(live):
    thread = live.start("account", {"login": {"user": "ada", "password": SECRET}})
    client, api = signed_in("operator"), Api("operator")
    body = {"action": "edit", "edits": {"login": {"user": "grace", "password": MASK}}}
    form = client.get(f"/threads/{thread.pk}/operate/?action=edit")
    typed = {"edits.login": f'{{"user": "grace", "password": "{MASK}"}}'}
    shown = [form.text, previewed(live, client, form, **typed)]
    shown.append(preview := api.post(f"threads/{thread.pk}/operate/preview/", body)[1])
    run = api.post(f"threads/{thread.pk}/operate/", body | {"reason": "renamed"})[1]["run"]["id"]
    live.reviews.drain()
    shown += [api.get(f"runs/{key}/") for key in (run, preview["run"]["id"])]
    shown += [api.get(f"threads/{thread.pk}/operations/"), client.get(f"/operations/{run}/").text]
    assert live.state.values["login"] == {"user": "grace", "password": SECRET}
    assert [str(found)[:80] for found in shown if SECRET in str(found)] == []


@pytest.mark.slow
def test_the_api_previews_acts_and_lists(live):
    thread, api = live.start("payout"), Api("operator")
    route = f"threads/{thread.pk}/operate/"
    body = {"action": "rollback", "checkpoint_id": live.before("send"), "edits": {"amount": "5"}}
    status, preview = api.post(f"{route}preview/", body)
    assert (status, preview["next"], preview["undone"]) == (202, ["send"], ["send", "tell"])
    assert {change["name"] for change in preview["changes"]} == {"amount", "log", "outcome"}
    assert api.post(route, body)[1]["field"] == "reason"
    assert api.post(route, body | {"reason": "r", "seen": "0" * 32})[0] == 409
    assert api.post(route, {"action": "retry", "edits": {"a": 1}, "reason": "r"})[0] == 400
    status, reply = api.post(route, body | {"reason": "wrong amount", "seen": preview["seen"]})
    live.reviews.drain()
    assert api.get(f"runs/{preview['run']['id']}/")[1]["status"] == "succeeded"
    (listed,) = api.get(f"threads/{thread.pk}/operations/")[1]["results"]
    assert listed["run"] == reply["run"] | {"status": "succeeded"}
    assert (listed["edits"], listed["reason"]) == ({"amount": "5"}, "wrong amount")

    Run.objects.update(created_at=timezone.now() - dt.timedelta(hours=1))
    clear_previews()
    assert [run.pk for run in Run.objects.all()] == [reply["run"]["id"]]


def test_a_queued_action_is_cancelled_by_an_operator(live):
    live.start("payout", fail=True)
    run, client = live.ask("retry"), signed_in("operator")
    assert "Waiting for a free worker" in client.get(f"/runs/{run.pk}/", follow=True).text
    client.post(f"/operations/{run.pk}/cancel/")
    assert (live.finish(run).status, live.app.payments()) == ("cancelled", [])


def three_failures(live):
    threads = [live.start("payout", fail=True, thread_id=f"t-{n}") for n in (1, 2, 3)]
    return threads, errors_at_head(Position(threads[0]))[0]


@pytest.mark.slow
def test_a_bulk_retry_shows_the_count_and_a_result_for_each_thread(live):
    (first, _, _), _ = three_failures(live)
    client = signed_in("operator")
    address = link(client.get(first.get_absolute_url()), "Retry all 3 with this error")
    form = client.get(address)
    assert "3 of these 3 can be retried" in form.text
    live.invoke(None, thread_id="t-2")  # the application retries one by itself
    live.invoke(TRANSFER, thread_id="t-4", fail=True)  # and one more fails, which nobody saw
    data = hidden_inputs(form) | {
        "thread": re.findall(r'name="thread" value="([^"]+)"', compact(form))
    }
    assert client.post(address, data).status_code == 400
    results, again = (client.post(address, data | {"reason": "back up"}).url for _ in "12")
    live.reviews.drain()
    page = client.get(results).text
    assert (results, "2 succeeded" in page, "1 skipped" in page) == (again, True, True)
    assert (len(live.app.payments()), live.reviews.thread("t-4").status) == (3, "failed")


@pytest.mark.slow
def test_a_bulk_retry_by_api_passes_no_review_and_keeps_to_the_tokens_sources(live):
    _, error = three_failures(live)
    live.start("transfer", thread_id="gated")
    (live.app.folder / "fail").touch()
    live.reviews.carry_out(live.reviews.waiting("gated")[0])
    (live.app.folder / "fail").unlink()
    live.use("payout")
    api = Api("operator")
    found = api.get("retries/", error=error)[1]
    assert [bool(thread["refusal"]) for thread in found["threads"]] == [False] * 3 + [True]
    threads = [{"id": thread["id"], "seen": thread["seen"]} for thread in found["threads"]]
    body = {"error": error, "threads": threads, "reason": "back up"}
    retry = api.post("retries/", body)[1]
    live.reviews.drain()
    results = api.get(f"retries/{retry['id']}/")[1]["results"]
    assert [result["status"] for result in results] == ["succeeded"] * 3 + ["skipped"]
    assert len(live.app.payments()) == 3

    other = Source.objects.create(name="other", kind="push")
    token = create_token(actor=SHELL, name="elsewhere", role="operator", sources=[other])
    outsider = Client(headers={"Authorization": f"Bearer {token}"})
    hidden_from = outsider.get("/api/v1/retries/", {"error": error}).json()
    assert hidden_from == {"error": "", "count": 0, "threads": []}
    assert outsider.get(f"/api/v1/retries/{retry['id']}/").status_code == 404
    assert outsider.post("/api/v1/retries/", body, "application/json").status_code == 400
    run = results[0]["run"]
    assert outsider.get(f"/api/v1/threads/{threads[0]['id']}/operations/").status_code == 404
    assert signed_in("viewer").get(f"/operations/{run}/").status_code == 200
