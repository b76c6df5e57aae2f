"""The set-up page, the routes beside it, and the pages that lead there."""

import html
import json
import re
from functools import partial

import pytest
from django.test import Client

from tests.experiments.support import ENGINEER, before
from tests.monitoring.notifications.receivers import at_once
from tests.runs.graphs.conftest import api
from tests.support.archives import on_both_archives
from tests.support.pages import compact
from tests.support.reviews import signed_in
from timetravel.accounts.users import set_roles
from timetravel.audit.events import SHELL, Event
from timetravel.errors import Conflict
from timetravel.experiments.queries import blocked_calls_of
from timetravel.models import AuditEntry, AuditPayload
from timetravel.runs.graphs.setup import Answer, GraphSetup, Kind, set_up_graph

PAGE, ROUTE = "/graphs/new_shop/setup/", "/api/v1/graphs/new_shop/setup/"


def form_on(page):
    """What a browser would send if nothing were touched."""
    sent = r'<input type="(?:hidden|radio(?=[^>]* checked))" name="([^"]+)" value="([^"]*)"'
    return {html.unescape(name): value for name, value in re.findall(sent, compact(page))}


def answers(graph="new_shop"):
    return GraphSetup.named(graph).node_answers


def test_the_page_shows_masked_source_and_saves_audited_answers(experiments):
    experiments.record("shop")
    engineer = signed_in("engineer")
    page = engineer.get(PAGE)
    assert "def pay(state):" in page.text and "HUSH" not in page.text
    filled = form_on(page) | {"node:price": "safe", "node:pay": "guarded"}
    for _ in range(2):  # a double click
        assert engineer.post(f"{PAGE}?back=/threads/", filled).url == "/threads/"
    assert answers() == {"price": "safe", "pay": "guarded"}
    entry = AuditEntry.objects.get(event=Event.GRAPH_SET_UP)
    told = json.loads(AuditPayload.objects.get(entry=entry).text)
    assert told["answers"][0] == {"node": "pay", "was": "", "is": "guarded"}
    assert engineer.post(f"{PAGE}?back=//example.invalid/", {}).url == PAGE


@on_both_archives
def test_of_two_engineers_who_answer_at_once_one_is_told(experiments):
    experiments.record("shop")

    def answer(value):
        given = [Answer(Kind.NODE, "pay", value, seen="")]
        return set_up_graph(actor=ENGINEER, graph=experiments.name, answers=given)

    safe, guarded = at_once(partial(answer, "safe"), partial(answer, "guarded"))
    assert {type(safe), type(guarded)} == {int, Conflict}
    assert answers() == {"pay": "safe" if safe == 1 else "guarded"}


def test_a_stale_form_overwrites_no_newer_answer(experiments):
    experiments.record("shop")
    experiments.say({"pay": "safe"})
    engineer = signed_in("engineer")
    stale = form_on(engineer.get(PAGE))
    experiments.say({"pay": "guarded", "price": "guarded"})
    assert engineer.post(PAGE, stale).status_code == 302
    refused = engineer.post(PAGE, stale | {"node:price": "safe"})
    assert (refused.status_code, form_on(refused)["node:price"]) == (409, "guarded")
    assert answers() == {"price": "guarded", "pay": "guarded"}


@pytest.mark.parametrize("role", ["viewer", "reviewer", "operator"])
def test_other_roles_see_who_may_answer_but_no_source(experiments, role):
    experiments.record("shop")
    page = signed_in(role).get(PAGE)
    assert "engineer or admin" in page.text and "def pay" not in page.text
    assert signed_in(role).post(PAGE, {"node:pay": "safe"}).status_code == 403
    assert api(role).post(ROUTE, {"nodes": {"pay": "safe"}}, "application/json").status_code == 403


def test_an_engineer_of_one_source_settles_calls_but_classifies_nothing(experiments):
    experiments.record("shop")
    experiment, engineer = experiments.fork("pay"), Client()
    engineer.force_login(
        set_roles(actor=SHELL, name="e", roles=["engineer"], source=experiments.source)
    )
    url, (hold,) = experiment.get_absolute_url(), blocked_calls_of(experiment)
    assert "Use the recorded result" in engineer.get(url).text
    assert engineer.post(PAGE, {"node:pay": "safe"}).status_code == 403
    scoped, body = api(sources=[experiments.source]), {"calls": {hold.key: "safe"}}
    assert scoped.post(f"/api/v1{url}continue/", body, "application/json").status_code == 403
    assert answers() == {}


def test_the_api_reads_gives_and_takes_back_answers(experiments):
    experiments.record("shop")
    client = api()

    def post(**body):
        return client.post(ROUTE, body, "application/json")

    nodes = post(nodes={"pay": "guarded"}).json()["nodes"]
    assert [(n["path"], n["standing"]) for n in nodes] == [
        ("price", "unclassified"),
        ("pay", "guarded"),
    ]
    for bad in ({"price": "safe", "pya": "safe"}, {"pay": "fine"}, {"pay": ["safe"]}):
        assert post(nodes=bad).status_code == 400
    assert "no field 'x'" in post(context={"x": "default"}).json()["detail"]
    assert answers() == {"pay": "guarded"}
    assert (post(nodes={"pay": None}).status_code, answers()) == (200, {})
    assert client.get("/api/v1/graphs/nowhere/setup/").status_code == 404


def test_the_api_accepts_a_default(experiments):
    experiments.record("careful")
    body = {"context": {"dry_run": "default"}}
    reply = api().post("/api/v1/graphs/new_careful/setup/", body, "application/json").json()
    assert [(f["name"], f["default_accepted"]) for f in reply["context"]] == [("dry_run", True)]


def test_a_held_experiment_asks_on_its_own_page(experiments):
    thread, engineer = experiments.record("shop"), signed_in("engineer")
    start = before(thread, "price").checkpoint_id
    assert PAGE in engineer.get(f"/threads/{thread.pk}/fork/?checkpoint={start}").text
    experiment = experiments.fork("pay")
    url, (hold,) = experiment.get_absolute_url(), blocked_calls_of(experiment)
    page = engineer.get(url)
    assert PAGE in page.text and "def pay(state):" in page.text
    assert engineer.post(f"{url}continue/", form_on(page)).status_code == 400
    engineer.post(f"{url}continue/", form_on(page) | {f"class.{hold.key}": "guarded"})
    assert (experiments.finish(experiment).status, answers()) == ("done", {"pay": "guarded"})


@pytest.mark.slow
def test_the_review_page_says_beforehand_that_the_context_would_be_refused(experiments):
    experiments.record("careful")
    (review,), link = experiments.waiting(), "/graphs/new_careful/setup/"
    reviewer, engineer = signed_in("reviewer"), signed_in("engineer")
    text = reviewer.get(review.get_absolute_url()).text
    assert text.index("passed for dry_run") < text.index(link) < text.index('name="checkpoint_id"')
    together = reviewer.post("/reviews/bulk/", {"review": review.pk, "verdict": "approve"})
    assert "passed for dry_run" in together.text
    assert link in reviewer.get(experiments.carry_out(review, answer=True).get_absolute_url()).text
    assert link in engineer.get(experiments.fork("transfer").get_absolute_url()).text
    engineer.post(link, form_on(engineer.get(link)) | {"context:dry_run": "default"})
    assert link not in reviewer.get(review.get_absolute_url()).text
