"""A server runs a decision at most once, whoever races for it and whatever is lost on the way."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from django.utils import timezone

from tests.support import archives
from tests.support.agent_servers import on_both_servers
from tests.support.dashboards import Dashboard, wait_for
from tests.support.served_reviews import Proxy, on_both_apis, on_every_way
from tests.support.servers import free_port, program
from timetravel.audit.events import SHELL
from timetravel.errors import Unconfirmed
from timetravel.formats.store_claims import Claimant
from timetravel.models import Run
from timetravel.runs.finish import cancel_run, settle_run
from timetravel.runs.served.remote import RemoteThread, ServerClaim
from timetravel.sources.agent_servers.connection import Server


@on_every_way
def test_an_answer_that_comes_after_the_applications_is_not_sent(served):
    server = served.server
    thread_id, name = served.pause("form")
    run = served.decide(name, answer="from the desk")
    server.run(thread_id, "form", command={"resume": "Ada"})

    run = served.finish(run)

    # The server would have given it to the next question.
    assert (run.status, served.proxy.runs_sent) == ("refused", 0)
    assert [review.title for review in served.waiting(thread_id)] == ["Age?"]


@on_both_apis
def test_a_run_that_the_application_overtook_on_its_way_is_no_success(served):
    server = served.server
    thread_id, review = served.pause("payment")

    def late(send):
        server.run(thread_id, "payment", command={"resume": False})
        return send()

    served.proxy.on_run = late
    run = served.carry_out(review, answer=True)

    assert run.status == {"langgraph": "failed", "aegra": "refused"}[server.kind]
    assert (server.payments(thread_id), served.waiting(thread_id)) == ([], [])
    assert server.status(thread_id) == "idle"


@on_both_apis
def test_the_application_resuming_at_the_same_moment_is_kept_out_or_reported(served):
    server = served.server
    thread_id, review = served.pause("breakpoint")
    body = {"assistant_id": "breakpoint", "checkpoint": {"checkpoint_ns": ""}}

    def beside(send):
        with server.fault("hang", thread_id):
            server.call("POST", f"/threads/{thread_id}/runs", body)
            wait_for(lambda: server.payments(thread_id))
            if (reply := send()).is_success:
                wait_for(lambda: len(server.payments(thread_id)) == 2)
        return reply

    served.proxy.on_run = beside
    run = served.carry_out(review)

    if server.kind == "langgraph":
        assert (run.status, len(server.payments(thread_id))) == ("refused", 1)
    else:
        assert run.result["ran_twice"].startswith("pay ran twice")


@on_both_apis
def test_a_lost_reply_is_not_sent_again(served, configure):
    server, proxy = served.server, served.proxy
    for lose in (lambda send: send() and None, lambda send: send() and httpx.Response(502)):
        thread_id, review = served.pause("payment")
        proxy.on_run, proxy.runs_sent = lose, 0
        run = served.carry_out(review, answer=True)
        assert (run.status, proxy.runs_sent, len(server.payments(thread_id))) == ("succeeded", 1, 1)
    assert len(server.call("POST", "/threads/search", {})) == 2  # the claims are released

    # A request that never arrived looks the same, and is left to a person.
    configure(lease=1)
    thread_id, review = served.pause("payment")
    proxy.on_run, proxy.runs_sent = lambda send: None, 0
    run = served.carry_out(review, answer=True)
    assert (run.status, review.status, proxy.runs_sent) == ("unknown", "stuck", 1)
    settle_run(actor=SHELL, run=run, took_effect=False, reason="no payment")
    configure(lease=15)
    proxy.on_run = None
    assert served.carry_out(review, answer=True, confirm_repeat=True).status == "succeeded"
    assert len(server.payments(thread_id)) == 1


@on_every_way
def test_a_cancelled_run_is_unknown_and_can_be_answered_anew(served):
    server = served.server
    thread_id, review = served.pause("payment")
    run = served.decide(review, answer=True)
    with server.fault("hang", thread_id), served.working():
        wait_for(lambda: server.payments(thread_id))
        cancel_run(actor=SHELL, run=run)
    run.refresh_from_db()
    assert (run.status, server.runs(thread_id)[0]["status"]) == ("unknown", "interrupted")

    settle_run(actor=SHELL, run=run, took_effect=False, reason="it was reversed")
    run = served.carry_out(review, answer=False, confirm_repeat=True)

    assert (run.status, run.error, server.status(thread_id)) == ("succeeded", "", "idle")
    assert server.state(thread_id)["values"]["outcome"] == "declined: False"
    assert len(server.payments(thread_id)) == 1


def test_another_partys_attempt_and_its_abandoned_claim_are_noticed(served, configure):
    server = served.server
    thread_id, review = served.pause("payment")
    with server.fault("hang", thread_id):
        body = {"assistant_id": "payment", "command": {"resume": True}}
        other = server.call("POST", f"/threads/{thread_id}/runs", body)["run_id"]
        wait_for(lambda: server.payments(thread_id))
        server.call("POST", f"/threads/{thread_id}/runs/{other}/cancel?wait=1")
    wait_for(lambda: server.status(thread_id) != "busy")
    with Server(server.url).connect() as connection:
        assert ServerClaim(RemoteThread(connection, thread_id), Claimant("t", "gone")).try_to_take()
    configure(lease=1)

    run = served.carry_out(review, answer=True)

    assert (run.status, review.status, served.proxy.runs_sent) == ("refused", "open", 0)
    assert other in run.error
    with pytest.raises(Unconfirmed):
        served.decide(review, answer=True)
    assert len(server.call("POST", "/threads/search", {})) == 1


def approve(dashboard, review):
    return dashboard.api(f"reviews/{review['id']}/decision/", {"answer": True})


@on_both_servers
def test_twenty_approvals_in_two_archives_and_a_kill_each_run_once(
    server, dashboard, sqlite_template, tmp_path_factory
):
    raced = server.emptied().start("payment")
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(server.url))
        first = dashboard.serve(proxy.url)
        [review] = first.open_reviews()
        folder = tmp_path_factory.mktemp("second")
        with archives.sqlite_archive(sqlite_template, folder) as url:
            second = stack.enter_context(Dashboard(url, folder)).serve(proxy.url)
            [other] = second.open_reviews()
            tries = [(first, review), (second, other)] * 10
            with ThreadPoolExecutor(len(tries)) as pool:
                replies = list(pool.map(lambda pair: approve(*pair), tries))
            runs = [
                board.outcome(body["run"]["id"])["status"]
                for (board, _), (status, body) in zip(tries, replies, strict=True)
                if status == 202
            ]
            second.stop(signal.SIGKILL)
        assert sorted(runs) in (["refused", "succeeded"], ["succeeded"])
        assert (len(server.payments(raced)), proxy.runs_sent) == (1, 1)

        # The dashboard dies before it has the reply, and is back while the node still runs.
        killed, accepted = server.start("payment"), threading.Event()
        proxy.on_run = lambda send: send() and first.stop(signal.SIGKILL) and accepted.set()
        with server.fault("hang", killed):
            [review] = wait_for(first.open_reviews)
            run_id = approve(first, review)[1]["run"]["id"]
            assert accepted.wait(60)
            Run.objects.filter(pk=run_id).update(lease_until=timezone.now())  # saves the wait
            first.serve()
            assert first.api(f"runs/{run_id}/")[1]["status"] == "running"
            assert first.stop() == 0  # a clean stop does not wait for it either
            first.serve()
        assert first.outcome(run_id)["status"] == "succeeded"
        assert (len(server.payments(killed)), proxy.runs_sent) == (1, 2)
        assert server.status(killed) == "idle"


@pytest.mark.parametrize("archive", ["postgres"], indirect=True)
def test_a_worker_with_no_graphs_decides_on_aegras_postgres_through_its_server(aegra, dashboard):
    thread_id, port = aegra.emptied().start("payment"), free_port()
    dashboard.env["TIMETRAVEL_BROKER_URL"] = f"redis://127.0.0.1:{port}/0"
    redis = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with ExitStack() as stack:
        for command in (redis, [dashboard.script, "worker"]):
            place = {"cwd": dashboard.folder, "env": dashboard.env}
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **place)
            stack.enter_context(process)
            stack.callback(process.kill)
        dashboard.serve(aegra.database, "--server", aegra.url)
        [review] = wait_for(dashboard.open_reviews, timeout=120)

        run = dashboard.outcome(approve(dashboard, review)[1]["run"]["id"])

    assert (run["status"], run["graph"]) == ("succeeded", "payment")
    assert (len(aegra.payments(thread_id)), aegra.status(thread_id)) == (1, "idle")
