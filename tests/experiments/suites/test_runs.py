import datetime as dt
import threading
from concurrent.futures import ThreadPoolExecutor
from io import StringIO

import pytest
from django.core.management import call_command
from django.db import connection
from django.test import Client
from django.utils import timezone
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from tests.experiments.suites.conftest import shop_spec
from tests.experiments.support import ENGINEER, before
from tests.support.dashboards import wait_for
from tests.support.reviews import signed_in
from timetravel.accounts.tokens import create_token
from timetravel.archive.erasure import delete_rows
from timetravel.audit.events import SHELL, Actor
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.experiments.suites import queries, runs
from timetravel.experiments.suites.actions import accept_result, change_case, restore_baseline
from timetravel.experiments.suites.storage import decode
from timetravel.formats.masks import Masks
from timetravel.models import Run, Source, Thread
from timetravel.models.experiments import Case, CaseResult, Experiment, SuiteRun


@pytest.fixture
def shared_child(monkeypatch, runner):
    """A run uses the tests' child in place of starting its own, with a version of the shop."""

    class Lent:
        version = "shop"
        describe, close = runner.describe, lambda self: None
        unclassified, lines_to_add = runner.unclassified, runner.lines_to_add

        def run(self, case):
            return runner.run(case | {"graph": self.version})

    lent = Lent()
    monkeypatch.setattr(runs, "CaseRunner", lambda *_: lent)
    return lent


def finish():
    runs.perform(run := runs.take_next_suite_run(), [shop_spec()])
    return SuiteRun.objects.get(pk=run.pk)


@pytest.mark.slow
def test_drift_fails_until_the_team_accepts_it(suites, shared_child):
    suites.shop()
    case, shared_child.version = suites.save("price", reuse_recorded=True), "dearer"

    def run():
        runs.start_run(actor=ENGINEER, suite=case.suite)
        return finish()

    first, second = run(), run()
    assert (first.status, first.results.get().status) == ("failed", "drifted")
    accept_result(actor=ENGINEER, result=first.results.get())
    with pytest.raises(Conflict, match="changed since this run"):
        accept_result(actor=ENGINEER, result=second.results.get())
    assert run().status == "passed"
    with pytest.raises(Conflict, match="changed this case meanwhile"):
        restore_baseline(actor=ENGINEER, case=case, revision=case.revision)
    restore_baseline(actor=ENGINEER, case=case)
    assert run().status == "failed"
    assert not Experiment.objects.exists() and not Run.objects.exists()
    assert Thread.objects.count() == 1
    delete_rows(case.thread)
    assert not Case.objects.exists() and not CaseResult.objects.exists()


@pytest.mark.slow
def test_the_command_runs_a_saved_suite(suites, tmp_path):
    suites.shop()
    suites.save("price", reuse_recorded=True)
    out, target = StringIO(), ["--graph", "tests.experiments.suites.shop:dearer"]
    with pytest.raises(SystemExit, match="1"):
        call_command("suite", "run", "checkout", *target, "--junit", tmp_path / "r.xml", stdout=out)
    call_command("suite", "list", stdout=out)
    call_command("suite", "export", "checkout", tmp_path / "s.json", stdout=out, stderr=out)
    assert "DRIFTED  case 1" in out.getvalue() and "checkout\t1 case\tfailed" in out.getvalue()
    assert '<failure type="drifted"' in (tmp_path / "r.xml").read_text()
    assert "planted" not in (tmp_path / "s.json").read_text() + out.getvalue()


@pytest.mark.slow
def test_cancelling_kills_the_case_in_hand(suites):
    suites.shop()
    suite = suites.save("pay").suite
    suites.save("price", faults=[{"kind": "wrong", "field": "amount", "value": 13}], timeout=600)
    run, stop = runs.start_run(actor=ENGINEER, suite=suite), threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(runs.serve_suites, [shop_spec("hanging")], stop)
        try:
            wait_for(run.results.filter(status="passed").exists)
            runs.cancel_run(actor=ENGINEER, run=run)
        finally:
            stop.set()
    run.refresh_from_db()
    assert (run.status, run.error) == ("cancelled", "It was cancelled by engineer-1.")
    assert [r.status for r in run.results.with_cases()] == ["passed", "waiting"]


@pytest.mark.parametrize("archive", ["sqlite", "postgres"], indirect=True)
def test_a_suite_has_one_run_at_a_time_and_one_server_takes_it(suites):
    suites.shop()
    suite, together = suites.save("price").suite, threading.Barrier(4)

    def race(action):
        try:
            together.wait()
            return action()
        except Conflict:
            return None
        finally:
            connection.close()

    for action in (lambda: runs.start_run(actor=ENGINEER, suite=suite), runs.take_next_suite_run):
        with ThreadPoolExecutor(4) as pool:
            assert sum(map(bool, pool.map(race, [action] * 4))) == 1
    suite.runs.update(lease_until=timezone.now() - dt.timedelta(seconds=1))
    runs.start_run(actor=ENGINEER, suite=suite)
    assert [run.status for run in suite.runs.order_by("pk")] == ["cancelled", "queued"]


def test_a_suite_exists_only_for_engineers_of_its_source(suites):
    suites.shop()
    case, other = suites.save("price"), Source.objects.create(name="other", kind="push")
    grants = {("engineer", other.pk), ("viewer", suites.source.pk)}
    outsider = Actor("user:9", "outsider", scoped=frozenset(grants))
    run = runs.start_run(actor=ENGINEER, suite=case.suite)
    assert not queries.suites_for(outsider)
    for find, row in [
        (queries.cases_for, case),
        (queries.runs_for, run),
        (queries.results_for, run.results.get()),
    ]:
        with pytest.raises(row.DoesNotExist):
            find(outsider).get(pk=row.pk)
    with pytest.raises(Forbidden):
        change_case(actor=outsider, case=case, name="mine")


def test_an_encrypted_threads_baseline_and_report_are_encrypted(suites, shared_child, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 32)
    suites.app.saver.serde = EncryptedSerializer.from_pycryptodome_aes()
    suites.shop()
    expected = [{"kind": "equals", "field": "total", "value": 1}]
    case = suites.save("price", expectations=expected, reuse_recorded=True)
    runs.start_run(actor=ENGINEER, suite=case.suite)
    result = finish().results.get()
    assert result.headline == ""
    assert queries.headline_of(result, Masks()) == 'Not met: total equals 1, but it is "75.0".'
    monkeypatch.delenv("LANGGRAPH_AES_KEY")
    for kept in (case.baseline, result.report):
        with pytest.raises(Invalid, match="set LANGGRAPH_AES_KEY"):
            decode(kept)


@pytest.mark.slow
def test_the_api_builds_runs_and_reports_without_a_secret(suites, shared_child):
    thread = suites.shop("t-1", "t-2", "other")
    token = create_token(actor=SHELL, name="ci", role="engineer")
    client = Client(headers={"Authorization": f"Bearer {token}"})

    def call(method, path, body=None, status=200):
        reply = getattr(client, method)(f"/api/v1/{path}", body, content_type="application/json")
        assert reply.status_code == status and b"planted" not in reply.content, reply.content
        return reply.json() if reply.get("Content-Type") == "application/json" else reply.content

    search = {"suite": "all", "search": {"thread_id": "t-2"}, "start": "node", "node": "pay"}
    built = call("post", "suites/", search, 201)
    assert [case["name"] for case in built["cases"]] == ["t-2 before pay"]
    assert "has this case already" in call("post", "suites/", search, 400)["detail"]
    assert (
        "'stauts' is not"
        in call("post", "suites/", search | {"search": {"stauts": 1}}, 400)["detail"]
    )
    fault = {"kind": "wrong", "field": "api_key", "value": "planted-other"}
    body = {"suite": "all", "name": "key", "checkpoint_id": before(thread, "pay").checkpoint_id}
    case = call("post", f"threads/{thread.pk}/cases/", body | {"faults": [fault]}, 201)
    call("patch", f"cases/{case['id']}/", {"faults": case["faults"], "reuse_recorded": True})
    assert Case.objects.get(pk=case["id"]).definition["faults"] == [fault]
    call("patch", f"cases/{case['id']}/", {"name": "late", "revision": 0}, 409)

    suite = f"suites/{built['suite']['id']}/"
    run = f"suite-runs/{call('post', f'{suite}runs/', status=202)['id']}/"
    call("get", f"{run}junit/", status=409)
    finish()
    results = call("get", run)["results"]
    assert [result["status"] for result in results] == ["passed", "drifted"]
    report = call("get", f"case-results/{results[1]['id']}/")
    assert [change["name"] for change in report["drift"]["state"]] == ["api_key"]
    assert b'failures="1"' in call("get", f"{run}junit/")
    call("post", f"case-results/{report['id']}/accept/", status=204)
    assert call("get", suite)["cases"][1]["accepted_by"] == "ci"
    call("post", f"{suite}export/", {"unmasked": True}, 403)
    call("delete", f"cases/{case['id']}/", status=204)
    assert len(call("post", f"{suite}export/", {})["cases"]) == 1
    call("delete", suite, status=204)
    assert call("get", "suites/")["results"] == []


@pytest.mark.slow
def test_pages_keep_what_was_typed_and_show_no_secret(suites, shared_child):
    thread, client = suites.shop(), signed_in("engineer")
    url = f"/threads/{thread.pk}/case/?checkpoint={before(thread, 'price').checkpoint_id}"
    form = {"suite": "s", "name": "<b>two</b>", "wrong.amount": "2", "reuse_recorded": "on"}
    form |= {"faults.0.kind": "empty", "faults.0.target": "api_key"}
    form |= {
        "expectations.0.kind": "equals",
        "expectations.0.target": "totl",
        "expectations.0.value": "4",
    }
    refused = client.post(url, form)
    assert refused.status_code == 400
    assert "Did you mean total?" in refused.text and 'value="totl"' in refused.text
    assert client.post(url, form | {"expectations.0.target": "total"}).status_code == 302
    case = Case.objects.get()
    client.post(f"/suites/{case.suite_id}/run/")
    run = finish()
    pages = [row.get_absolute_url() for row in (case, case.suite, run, run.results.get())]
    texts = [client.get(page).text for page in pages]
    assert all("&lt;b&gt;two" in text and "planted" not in text for text in texts)
    assert "total equals 4, but it is &quot;3.0&quot;" in texts[-1]
    opened = client.post(f"/cases/{case.pk}/experiment/")
    assert opened.url == Experiment.objects.get().get_absolute_url()
    assert Experiment.objects.get().fork["edits"] == {"amount": "2", "api_key": ""}
    client.post(case.get_absolute_url(), {"name": "kept", "drop.faults.0": "on"})
    assert [fault["kind"] for fault in Case.objects.get().definition["faults"]] == ["wrong"]


@pytest.mark.slow
def test_a_search_offers_to_build_a_suite_and_the_form_keeps_what_was_typed(suites):
    suites.shop("t-1", "t-2")
    client, url = signed_in("engineer"), "/suites/from-search/?node=pay"
    assert "Build a suite" not in client.get("/threads/").text
    assert url in client.get("/threads/?node=pay").text
    assert 'value="t-2"' in client.get(f"{url}&q=t-2").text
    form = {"suite": "paying", "start": "node", "node": "pay", "judge": "no_error"}
    refused = client.post(url, form | {"limit": "few"})
    assert refused.status_code == 400
    assert "must be a whole number" in refused.text and 'value="paying"' in refused.text
    assert client.post(url, form | {"limit": "1"}).status_code == 302
    assert Case.objects.get().definition["expectations"] == [{"kind": "no_error"}]
