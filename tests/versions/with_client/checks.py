"""What an application does with timetravel-client, checked in its own interpreter.

`test_client.py` runs this as a program, from a copy beside `application.py` and `graphs.py`. It
takes the folder that holds the dashboard's own `timetravel`, and the address of each store.
"""

import asyncio
import logging
import os
import pkgutil
import sys
import time
import traceback
from contextlib import contextmanager
from datetime import datetime, timezone
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import httpx
import shop
from application import async_saver_at, bound_to, saver_at
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import timetravel
from timetravel.client import (
    AlreadyClaimed,
    Application,
    Client,
    LogHandler,
    NotApplied,
    apush,
    bind,
    claim,
    mirror,
    push,
)

DASHBOARDS_COPY, OWN_STORE, ATTACHED_STORE, BARE_STORE = sys.argv[1:]
TO = {"url": os.environ["TIMETRAVEL_URL"], "token": os.environ["TIMETRAVEL_TOKEN"]}
ORDER = {"amount": 250}
client = Client()


def config_of(thread_id):
    folder = Path.cwd() / "threads" / thread_id
    folder.mkdir(parents=True, exist_ok=True)
    return {"configurable": {"thread_id": thread_id, "folder": str(folder)}}


def file_of(thread_id, name):
    return Path(config_of(thread_id)["configurable"]["folder"], name)


def payments(thread_id):
    ledger = file_of(thread_id, "ledger")
    return ledger.read_text().splitlines() if ledger.exists() else []


def wait_for(find):
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def review_of(thread_id):
    return wait_for(lambda: [one for one in client.reviews() if one.thread_id == thread_id])[0]


@contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def assert_succeeds(run):
    ended = client.wait(run)
    assert ended.status == "succeeded", ended


def assert_archived(thread_id, saved):
    history = client.history(thread_id)
    assert len(saved) > 1 and {c.id for c in history} == {s.checkpoint["id"] for s in saved}
    assert history[0].time <= datetime.now(timezone.utc)
    assert client.state(thread_id).values["amount"] == 250
    assert review_of(thread_id).node == "transfer"


def check_it_is_the_installed_client_and_each_of_its_modules_imports():
    assert Path(timetravel.__file__).is_relative_to(sys.prefix)
    for module in pkgutil.walk_packages(timetravel.__path__, "timetravel."):
        import_module(module.name)
    assert all(getattr(timetravel.client, name) for name in timetravel.client.__all__)
    assert not find_spec("django")
    with raises(ImportError, "install timetravel-dashboard"):
        timetravel.Checkpointer()


def check_a_log_line_names_its_thread_node_and_step():
    saver, handler = InMemorySaver(), LogHandler(**TO)
    shop.log.addHandler(handler)

    async def serve(name, speaker):
        graph = bound_to(shop.talkative(speaker), saver)
        with bind(order_id=name):
            await graph.ainvoke(ORDER, config_of(name))
        shop.log.warning("outside")

    async def serve_both():
        await asyncio.gather(serve("log-async", shop.saying_later), serve("log-mixed", shop.saying))

    bound_to(shop.talkative(shop.saying), saver).invoke(ORDER, config_of("log-sync"))
    asyncio.run(serve_both())
    handler.flush(60)
    push(saver, **TO)
    for name in ("log-sync", "log-async", "log-mixed"):
        steps = {node: c.id for c in client.history(name) for node in c.next}
        lines = httpx.get(
            f"{TO['url']}/api/v1/threads/{client.thread(name).id}/logs/",
            headers={"Authorization": f"Bearer {TO['token']}"},
            timeout=60,
        ).json()["results"]
        found = [(x["message"], x["node"], x["link"], x["checkpoint_id"]) for x in lines]
        nodes = ("check", "left", "quote", "right")
        assert sorted(found) == [(f"in {n}", n, "exact", steps[n]) for n in nodes], (name, found)


def check_a_sync_saver_is_pushed_and_mirrored():
    with saver_at(OWN_STORE) as stored:
        for kind, saver in (("memory", InMemorySaver()), ("stored", stored)):
            pushed, mirrored = f"push-{kind}", f"mirror-{kind}"
            bound_to(shop.transfer, saver).invoke(ORDER, config_of(pushed))
            assert push(saver, **TO, source="bank", thread_ids=[pushed]).threads == 1
            with mirror(saver, **TO, source="bank") as wrapped:
                bound_to(shop.transfer, wrapped).invoke(ORDER, config_of(mirrored))
                assert wrapped.flush()
            for name in (pushed, mirrored):
                assert_archived(name, list(saver.list(config_of(name))))
            again = push(saver, **TO, source="bank", thread_ids=[mirrored])
            assert (again.checkpoints, again.writes) == (0, 0)


async def check_an_async_saver_is_pushed_and_mirrored():
    async with async_saver_at(OWN_STORE) as saver:
        await bound_to(shop.transfer, saver).ainvoke(ORDER, config_of("apush"))
        assert (await apush(saver, **TO, source="bank", thread_ids=["apush"])).threads == 1
        with mirror(saver, **TO, source="bank") as wrapped:
            await bound_to(shop.transfer, wrapped).ainvoke(ORDER, config_of("amirror"))
            assert wrapped.flush()
        for name in ("apush", "amirror"):
            assert_archived(name, [saved async for saved in saver.alist(config_of(name))])
        again = await asyncio.to_thread(push, saver, **TO, source="bank", thread_ids=["amirror"])
        assert (again.threads, again.checkpoints, again.writes) == (1, 0, 0)


def check_a_reviewer_cannot_run_a_step_that_the_application_has_claimed():
    with saver_at(ATTACHED_STORE) as saver:
        graph, config = bound_to(shop.approval, saver), config_of("ours")
        (question,) = graph.invoke(ORDER, config)["__interrupt__"]
        review = review_of("ours")
        with claim(graph, config, question.id):
            with raises(AlreadyClaimed, "being resumed"), claim(graph, config, question.id):
                pass
            run = client.wait(client.decide(review, "reviewer"))
            assert run.status == "refused" and "the application" in run.error, run
            graph.invoke(Command(resume={question.id: "customer"}), config)
    assert payments("ours") == ["pay customer 250"]


async def check_the_application_cannot_claim_a_step_that_a_reviewer_runs_or_ran():
    config = config_of("theirs")
    with saver_at(ATTACHED_STORE) as saver:
        (question,) = bound_to(shop.approval, saver).invoke(ORDER, config)["__interrupt__"]
    file_of("theirs", "hang").touch()
    run = client.decide(review_of("theirs"), "reviewer")
    async with async_saver_at(ATTACHED_STORE) as saver:
        graph = bound_to(shop.approval, saver)
        wait_for(lambda: payments("theirs") or client.run(run.id).error)
        assert payments("theirs"), client.run(run.id)
        try:
            with raises(AlreadyClaimed, "being resumed"):
                async with claim(graph, config, question.id):
                    pass
        finally:
            file_of("theirs", "hang").unlink()
        assert_succeeds(run)
        with raises(AlreadyClaimed, "no longer waits"):
            async with claim(graph, config, question.id):
                pass
    assert payments("theirs") == ["pay reviewer 250"]


def check_an_answered_question_cannot_be_claimed_while_its_sibling_waits():
    graph, config = bound_to(shop.two_questions, InMemorySaver()), config_of("siblings")
    graph.invoke(ORDER, config)
    ids = {asked.value: asked.id for asked in graph.get_state(config).interrupts}
    with claim(graph, config, ids["pay"]):
        graph.invoke(Command(resume={ids["pay"]: "yes"}), config)
    with raises(AlreadyClaimed, "no longer waits"), claim(graph, config, ids["pay"]):
        pass
    with claim(graph, config, ids["sign"]):
        graph.invoke(Command(resume={ids["sign"]: "yes"}), config)
    assert graph.get_state(config).values["log"] == ["pay yes 250", "signed yes"]
    assert payments("siblings") == ["pay yes 250"]


def check_a_graph_gets_the_dashboards_client_whether_or_not_it_has_its_own():
    said = [f"{DASHBOARDS_COPY}/timetravel/client", "describe"]
    for name, address in (("installed", ATTACHED_STORE), ("bare", BARE_STORE)):
        with saver_at(address) as saver:
            graph = bound_to(shop.approval, saver)
            graph.invoke(ORDER, config_of(name))
            assert_succeeds(client.decide(review_of(name), "yes"))
            log = graph.get_state(config_of(name)).values["log"]
            assert log[1:] == [*said, "experiment: False"], log
    step = next(c for c in client.history("installed") if c.next == ["describe"])
    replay = client.replay("installed", step)
    assert_succeeds(replay)
    assert client.state(replay).values["log"][1:] == [*said, "experiment: True"]


def handed(dashboard, thread_id, *answer, **more):
    assert dashboard.pending(thread_id)
    client.decide(review_of(thread_id), *answer, **more)
    (decision,) = [event for event in dashboard.decisions() if event.thread_id == thread_id]
    return decision


def assert_carried_out(dashboard, decision, *paid):
    assert_succeeds(decision.run)
    assert payments(decision.thread_id) == list(paid)
    assert not dashboard.pending(decision.thread_id)


def check_a_handed_over_decision_is_carried_out_once():
    dashboard = Application(**TO, source="bank", timeout=60)
    with saver_at(OWN_STORE) as stored:
        graph = bound_to(shop.approval, dashboard.mirror(stored))
        graph.invoke(ORDER, config_of("resume"))
        decision = handed(dashboard, "resume", "yes", edits={"amount": 40})
        assert dashboard.resume(decision, graph, config_of("resume"))["log"][0] == "pay yes 40"
        with raises(NotApplied, ""):
            dashboard.resume(decision, graph, config_of("resume"))
        assert_carried_out(dashboard, decision, "pay yes 40")

    graph = bound_to(shop.approval, dashboard.mirror(InMemorySaver()))
    graph.invoke(ORDER, config_of("stream"))
    decision = handed(dashboard, "stream", "yes")
    with raises(NotApplied, ""), claim(graph, config_of("stream")):
        list(dashboard.stream(decision, graph, config_of("stream")))
    assert payments("stream") == []
    decision = handed(dashboard, "stream", "again")
    chunks = dashboard.stream(decision, graph, config_of("stream"), stream_mode="updates")
    assert [name for chunk in chunks for name in chunk] == ["pay", "describe"]
    assert_carried_out(dashboard, decision, "pay again 250")


def check_the_id_of_a_question_that_a_reviewer_answered_does_not_claim_the_next():
    dashboard, config = Application(**TO, source="bank", timeout=60), config_of("twice")
    graph = bound_to(shop.interview, dashboard.mirror(InMemorySaver()))
    (first,) = graph.invoke(ORDER, config)["__interrupt__"]
    (second,) = dashboard.resume(handed(dashboard, "twice", "one"), graph, config)["__interrupt__"]
    for stale in (first.id, first.id, first):
        with raises(AlreadyClaimed, "question"), claim(graph, config, stale):
            pass
    with claim(graph, config, second):
        graph.invoke(Command(resume={second.id: "two"}), config)
    assert payments("twice") == ["one two"]


async def check_an_async_application_carries_out_decisions():
    dashboard = Application(**TO, source="bank", timeout=60)
    async with async_saver_at(OWN_STORE) as stored:
        saver = dashboard.mirror(stored)
        graph = bound_to(shop.transfer, saver)
        await graph.ainvoke(ORDER, config_of("aresume"))
        decision = handed(dashboard, "aresume", edits={"amount": 40})
        await dashboard.aresume(decision, graph, config_of("aresume"))
        assert_carried_out(dashboard, decision, "transfer 40")

        # On Python 3.10, LangGraph's own `interrupt` does not work in an async run.
        asks = sys.version_info >= (3, 11)
        graph = bound_to(shop.approval if asks else shop.transfer, saver)
        await graph.ainvoke(ORDER, config_of("astream"))
        decision = handed(dashboard, "astream", *(["yes"] if asks else []))
        assert [chunk async for chunk in dashboard.astream(decision, graph, config_of("astream"))]
        assert_carried_out(dashboard, decision, "pay yes 250" if asks else "transfer 250")


def check_a_handed_over_edit_must_fit_its_tool():
    dashboard = Application(**TO, source="bank", timeout=60)
    graph = bound_to(shop.agent, dashboard.mirror(InMemorySaver()))
    graph.invoke({"messages": [("user", "A refund, please")]}, config_of("tool"))

    def decide(arguments):
        assert dashboard.pending("tool")
        messages = client.state("tool").values["messages"]
        messages[-1]["tool_calls"][0]["args"] = arguments
        return handed(dashboard, "tool", edits={"messages": messages})

    for wrong, why in (
        ({"cents": "all"}, "cents"),
        ({"cents": 1, "cent": 4}, "'cent'"),
        ({}, "req"),
    ):
        with raises(NotApplied, why):
            dashboard.resume(decide(wrong), graph, config_of("tool"))
    decision = decide({"cents": 400})
    dashboard.resume(decision, graph, config_of("tool"))
    assert_carried_out(dashboard, decision, "refund 400")


def check_the_self_check_that_hand_over_makes_on_an_untested_version_passes():
    import_module("timetravel.runner.self_check").check_live_runs()


def main():
    """Print each check that passes. The others leave their tracebacks on standard error."""
    logging.getLogger("shop").propagate = False
    failed = False
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            try:
                asyncio.run(check()) if asyncio.iscoroutinefunction(check) else check()
                print(name)
            except Exception:
                failed = True
                traceback.print_exc()
    sys.exit(failed)


if __name__ == "__main__":
    main()
