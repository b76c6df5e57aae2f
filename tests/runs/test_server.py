"""The real server, under races and kills."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from langgraph.types import interrupt

from tests.support import bank
from tests.support.apps import REPOSITORY, on_both_stores
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        os.kill(pid, 0)
        return not stat.exists() or stat.read_text().rpartition(")")[2].split()[0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False


def at_once(count, call):
    gate = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: (gate.wait(), call())[1], range(count)))


@on_both_archives
def test_twenty_simultaneous_approvals_pay_once(dashboard, app):
    dashboard.serve(app.address, "--graphs", app.langgraph_json())
    app.start("approval")
    (review,) = wait_for(dashboard.open_reviews)
    replies = at_once(
        20, lambda: dashboard.api(f"reviews/{review['id']}/decision/", {"answer": True})
    )
    assert sorted(status for status, _ in replies) == [202] + [409] * 19
    (run,) = (body["run"] for status, body in replies if status == 202)
    assert dashboard.outcome(run["id"])["status"] == "succeeded"
    assert app.payments() == ["Decimal('250.00')"]

    app.start("approval", "t-2")
    (review,) = wait_for(dashboard.open_reviews)
    path, key = f"reviews/{review['id']}/decision/", {"Idempotency-Key": "k"}
    first, *others = at_once(8, lambda: dashboard.api(path, {"answer": True}, **key))
    assert (first[0], others) == (202, [first] * 7)
    dashboard.outcome(first[1]["run"]["id"])
    assert len(app.payments()) == 2
    assert dashboard.run("audit", "verify").returncode == 0
    assert dashboard.stop() == 0
    assert "Traceback" not in dashboard.log.read_text()


@on_both_stores
def test_a_server_killed_just_after_the_payment_repeats_nothing(dashboard, app, tmp_path):
    (tmp_path / "timetravel.toml").write_text("lease = 2")
    app.start("transfer")
    (tmp_path / "hang").touch()
    arguments = app.address, "--graphs", app.langgraph_json()
    (review,) = dashboard.serve(*arguments).open_reviews()
    path = f"reviews/{review['id']}/decision/"
    run = dashboard.api(path, {})[1]["run"]["id"]
    pid = int(wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    dashboard.stop(signal.SIGKILL)
    wait_for(lambda: not is_running(pid))
    (tmp_path / "hang").unlink()

    assert dashboard.serve(*arguments).outcome(run)["status"] == "unknown"
    assert (dashboard.open_reviews(), dashboard.api(path, {"confirm_repeat": True})[0]) == ([], 409)
    settled = dashboard.api(f"runs/{run}/settle/", {"took_effect": True, "reason": "bank says so"})
    assert (settled[0], settled[1]["status"], dashboard.open_reviews()) == (200, "failed", [])
    assert len(app.payments()) == 1


def test_a_deploy_finishes_the_node_and_the_run_goes_on_after_it(dashboard, app, tmp_path):
    (tmp_path / "timetravel.toml").write_text("stop_grace = 0.01")
    app.start("transfer")
    (tmp_path / "hang").touch()
    arguments = app.address, "--graphs", app.langgraph_json()
    (review,) = dashboard.serve(*arguments).open_reviews()
    run = dashboard.api(f"reviews/{review['id']}/decision/", {})[1]["run"]["id"]
    pid = int(wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    dashboard.process.terminate()
    os.kill(pid, signal.SIGTERM)  # as systemd signals every process of a service
    wait_for(lambda: "finish its node" in dashboard.log.read_text())
    (tmp_path / "hang").unlink()
    assert dashboard.process.wait(60) == 0
    assert app.state("transfer").values["log"] == ["assessed", "paid"]

    assert dashboard.serve(*arguments).outcome(run)["status"] == "succeeded"
    assert app.state("transfer").values["log"] == ["assessed", "paid", "notified"]
    assert len(app.payments()) == 1


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("import os; os._exit(3)", "exited with code 3"),
        ("raise SystemExit('set API_KEY')", "set API_KEY"),
    ],
)
def test_a_graph_that_fails_to_import_is_reported_and_the_others_run(dashboard, app, code, error):
    (app.folder / "broken.py").write_text(code)
    app.start("transfer")
    good = f"{REPOSITORY}/tests/support/bank.py:transfer"
    dashboard.serve(app.address, "--graph", "broken:graph", "--graph", good)
    broken, working = dashboard.api("graphs/")[1]["results"]
    assert (broken["state"], working["state"]) == ("broken", "ready")
    assert error in broken["error"]
    (review,) = dashboard.open_reviews()
    run = dashboard.api(f"reviews/{review['id']}/decision/", {})[1]["run"]
    assert dashboard.outcome(run["id"])["status"] == "succeeded"


NEEDS_CONTEXT = """
from dataclasses import dataclass
from typing_extensions import TypedDict
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt

@dataclass
class Context:
    account: str

class State(TypedDict, total=False):
    charged: str

async def charge(state, runtime: Runtime[Context]):
    interrupt("Charge?")
    return {"charged": runtime.context.account}

def supply(thread_id, metadata, state):
    return {"context": Context(f"{metadata['order_id']} of {thread_id}")}

builder = StateGraph(State, context_schema=Context).add_node(charge).add_edge(START, "charge")
"""


def test_missing_context_refuses_before_the_approval_is_spent_and_a_hook_supplies_it(
    dashboard, app
):
    (app.folder / "billing.py").write_text(NEEDS_CONTEXT)
    app.start(bank.line(charge=lambda state: interrupt("Charge?")).compile())
    arguments = "--graph", "billing=billing:builder"
    (review,) = dashboard.serve(app.address, *arguments).open_reviews()
    path = f"reviews/{review['id']}/decision/"
    run = dashboard.outcome(dashboard.api(path, {"answer": 1})[1]["run"]["id"])
    assert (run["status"], dashboard.open_reviews()) == ("refused", [review])
    assert "needs account in its context" in run["error"]
    dashboard.stop()
    doctor = dashboard.run("doctor", *arguments)
    assert (doctor.returncode, "could not be carried out: The graph needs" in doctor.stdout) == (
        1,
        True,
    )

    (app.folder / "timetravel.toml").write_text('[graphs.billing]\ncontext = "billing:supply"')
    assert dashboard.run("doctor", *arguments).returncode == 0
    run = dashboard.serve(*arguments).api(path, {"answer": 1})[1]["run"]
    assert dashboard.outcome(run["id"])["status"] == "succeeded"
    stored = app.saver.get_tuple(app.config("t-1")).checkpoint["channel_values"]
    assert stored["charged"] == "ORD-7 of t-1"


@pytest.mark.parametrize(
    ("flags", "hint"), [([], "--graphs langgraph.json"), (["--read-only"], "--read-only")]
)
def test_a_server_that_cannot_run_says_why_and_keeps_the_review(dashboard, app, flags, hint):
    app.start("approval")
    (review,) = dashboard.serve(app.address, *flags).open_reviews()
    status, body = dashboard.api(f"reviews/{review['id']}/decision/", {"answer": True})
    assert (status, hint in body["detail"], dashboard.open_reviews()) == (400, True, [review])
