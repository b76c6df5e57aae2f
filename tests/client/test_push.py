import asyncio
import copy
import traceback

import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from tests.corpus import graphs
from tests.support import bank
from tests.support.servers import free_port
from timetravel.accounts.tokens import create_token
from timetravel.archive.compressing import expand
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.recipes import items_of
from timetravel.audit.events import SHELL
from timetravel.client import Pushed, PushError, apush, push, pushes
from timetravel.formats import wire
from timetravel.formats.values import Unreadable
from timetravel.models import Source


@pytest.mark.slow
def test_the_corpus_threads_arrive_as_they_stand_and_a_repeat_adds_nothing(to, threads):
    saver = InMemorySaver()
    scenarios = [found for found in graphs.SCENARIOS if "fan-out" not in found.thread_id]
    for scenario in scenarios:
        graph = copy.copy(getattr(graphs, scenario.graph))
        graph.checkpointer = saver
        scenario.drive(graph, scenario.thread_id)
    first = push(saver, **to)
    assert (first.threads, first.checkpoints) == (len(scenarios), len(list(saver.list(None))))
    assert {t.thread_id: (t.standing, t.reviews.count()) for t in threads()} == {
        s.thread_id: ("pending" if s.status == "paused" else s.status, s.open) for s in scenarios
    }
    assert push(saver, **to) == Pushed(len(scenarios), 0, 0)


def test_a_pushed_thread_can_be_read_but_not_resumed(server, to, threads, run, tmp_path):
    with SqliteSaver.from_conn_string(":memory:") as saver:
        run(saver, "approval")
        push(saver, **to)
    thread = threads().get()
    assert server.api(f"threads/{thread.pk}/state/")[1]["values"]["amount"] == "250.00"
    status, reply = server.api(f"reviews/{thread.reviews.get().pk}/decision/", {"answer": True})
    assert status in (400, 409)
    assert "only its own application can resume it" in reply["detail"]
    assert not thread.runs.exists()


def test_named_threads_alone_are_pushed_and_unknown_ones_are_reported(to, threads, run):
    saver = InMemorySaver()
    for thread_id in ("a", "b"):
        run(saver, "plain", thread_id)
    assert push(saver, **to, thread_ids=["b", "c"]).missing == ("c",)
    assert threads().get().thread_id == "b"


@pytest.mark.slow
def test_a_push_in_many_requests_asks_no_question_that_was_answered(to, threads, run, monkeypatch):
    class OldestFirst(InMemorySaver):
        def list(self, *arguments, **options):
            return reversed([*super().list(*arguments, **options)])

    monkeypatch.setattr(pushes, "BATCH_ROWS", 1)
    saver = OldestFirst()
    run(saver, "nested", "t-1", True)
    push(saver, **to)
    assert (threads().get().standing, threads().get().reviews.count()) == ("done", 0)


class AsyncOnly(BaseCheckpointSaver):
    def __init__(self, inner):
        self.inner = inner

    def alist(self, config):
        return self.inner.alist(config)


@pytest.mark.parametrize("how", ["push", "apush", "thread", "async-only", "after the loop"])
def test_an_async_saver_is_pushed_from_a_running_loop_or_outside_it(to, threads, how):
    async def notebook():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
            graph = bank.form.copy({"checkpointer": saver})
            await graph.ainvoke({}, graphs.cfg("t-1"))
            if how == "apush":
                await apush(saver, **to)
            elif how == "thread":
                await asyncio.to_thread(push, saver, **to)
            else:
                push(saver if how == "push" else AsyncOnly(saver), **to)
            assert (await graph.aget_state(graphs.cfg("t-1"))).next == ("fill",)

    if how == "after the loop":
        saver = InMemorySaver()
        asyncio.run(bank.form.copy({"checkpointer": saver}).ainvoke({}, graphs.cfg("t-1")))
        push(AsyncOnly(saver), **to)
    else:
        asyncio.run(notebook())
    assert threads().get().reviews.get().title == "Name?"


def test_push_says_so_rather_than_wait_for_the_loop_that_it_blocks(to):
    async def notebook():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as saver, saver.lock:
            with pytest.raises(PushError, match="apush"):
                push(saver, **to)

    asyncio.run(notebook())


def test_apush_reads_a_saver_that_is_only_sync(to, run):
    with SqliteSaver.from_conn_string(":memory:") as saver:
        run(saver, "plain")
        assert asyncio.run(apush(saver, **to)).checkpoints == 5


def test_a_nodes_second_question_replaces_its_first(to, threads, run):
    saver = InMemorySaver()
    run(saver, "form")
    push(saver, **to)
    run(saver, "form", "t-1", "Ada", start=False)
    push(saver, **to)
    found = threads().get().reviews.order_by("pk").values_list("title", "status")
    assert list(found) == [("Name?", "closed"), ("Age?", "open")]


def test_encrypted_rows_stay_encrypted_and_only_a_change_makes_a_revision(to, threads, run):
    saver = InMemorySaver(serde=EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16))
    run(saver, "form", note="lavender " * 30)
    push(saver, **to)
    assert push(saver, **to) == Pushed(1, 0, 0)
    thread = threads().get()
    assert thread.encrypted
    assert not any(b"lavender" in expand(item.data) for item in items_of(thread))
    assert not thread.revision_set.exists()
    run(saver, "form", "t-1", "Ada", start=False)
    push(saver, **to)
    assert push(saver, **to) == Pushed(1, 0, 0)
    assert [found.columns["channel"] for found in thread.revision_set.all()] == ["__interrupt__"]


def test_a_value_over_the_limit_is_reported_and_shown_as_such(to, threads, run, monkeypatch):
    monkeypatch.setattr(wire, "MAX_VALUE_BYTES", 5000)
    saver = InMemorySaver()
    run(saver, "approval", note="x" * 6000)
    assert push(saver, **to).oversize == ("t-1",)
    thread = threads().get()
    values = ArchivedHistory(thread).state(thread.head).values
    assert isinstance(values["note"], Unreadable)
    assert (values["risk_score"], thread.standing) == (0.1, "interrupted")


def failure(**to):
    with pytest.raises(PushError) as raised:
        push(InMemorySaver(), **to)
    assert to["token"].strip()[:20] not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


def test_a_wrong_token_or_address_is_one_clear_error_without_the_token(to):
    viewer, wrong = create_token(actor=SHELL, name="viewer", role="viewer"), "tt_" + "w" * 40
    assert "The token is wrong" in failure(**to | {"token": wrong})
    assert "you need the role" in failure(**to | {"token": viewer})
    assert "token must be" in failure(**to | {"token": f"{wrong}\nx"})
    assert "no push route" in failure(**to | {"url": f"{to['url']}/nowhere"})
    assert "cannot be reached" in failure(**to | {"url": f"http://127.0.0.1:{free_port()}"})
    for url in ("127.0.0.1:8000", "file:///tmp", "http://[", f"{to['url']}?t={to['token']}"):
        assert "url must be" in failure(**to | {"url": url})
    assert not Source.objects.filter(name=to["source"]).exists()


def test_a_redirect_is_not_followed_and_another_site_is_recognised(gateway):
    gateway.mode = "moved"
    assert "redirects" in failure(**gateway.to)
    assert gateway.requests == ["/api/v1/push/"]
    gateway.mode = "alien"
    assert "not as a timetravel dashboard" in failure(**gateway.to)


@pytest.mark.parametrize("kind", ["sqlite", "upload", "checkpointer"])
def test_nothing_is_pushed_into_a_source_of_another_kind(to, kind):
    Source.objects.create(name=to["source"], kind=kind, paused=True)
    assert "belongs to another source" in failure(**to)
