import datetime as dt
import time

import pytest

from tests.support import bank
from tests.support.api import Api
from tests.support.apps import Application
from tests.support.archives import on_both_archives
from tests.threads.logs.lines import jsonl, load, saying
from timetravel.archive.history import steps_of
from timetravel.audit.events import SHELL
from timetravel.demo.seed import seed
from timetravel.models import LogLine, Thread
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source
from timetravel.threads import timeline
from timetravel.threads.logs import links as linking
from timetravel.threads.logs.links import MARGIN, lines_of, link_lines, threads_of

SECOND = dt.timedelta(seconds=1)


def owners():
    """The threads of each message. Asking from either end must give the same."""
    found = {}
    for line in LogLine.objects.all():
        one = LogLine.objects.filter(pk=line.pk)
        found[line.message] = set(Thread.objects.filter(threads_of(one)))
        assert found[line.message] == {t for t in Thread.objects.all() if line in lines_of(t)}
    return found


def links(thread):
    found = link_lines(thread, lines_of(thread))
    return {link.line.message: (link.checkpoint.checkpoint_id, link.exact) for link in found}


@pytest.mark.slow
@on_both_archives
def test_a_line_links_exactly_by_its_checkpoint_and_otherwise_by_time(
    app, synced, django_assert_max_num_queries
):
    app.start("plain")
    thread = synced()
    first, second, third, *_, last = thread.checkpoint_set.order_by("checkpoint_id")
    named = {"thread_id": "t-1", "time": third.time}
    load(
        jsonl(
            named | {"message": "exact", "checkpoint_id": second.checkpoint_id},
            {"message": "only a checkpoint", "checkpoint_id": second.checkpoint_id},
            named | {"message": "only a thread"},
            named | {"message": "not archived", "checkpoint_id": "unknown"},
            named | {"message": "early", "time": first.time - 99 * MARGIN},
            {"message": "only a key", "orderId": "ord-7", "time": last.time + MARGIN},
            {"message": "too late", "order_id": "ORD-7", "time": last.time + MARGIN + SECOND},
            {"message": "too early", "order_id": "ORD-7", "time": first.time - MARGIN - SECOND},
            named | {"message": "another thread", "thread_id": "t-2", "order_id": "ORD-7"},
        )
    )
    with django_assert_max_num_queries(20) as queries:
        found = links(Thread.objects.select_related("source").get())
    assert found == {
        "exact": (second.checkpoint_id, True),
        "only a checkpoint": (second.checkpoint_id, True),
        "only a thread": (third.checkpoint_id, False),
        "not archived": (third.checkpoint_id, False),
        "early": (first.checkpoint_id, False),
        "only a key": (last.checkpoint_id, False),
    }
    assert len(queries) == 5
    assert {message for message, threads in owners().items() if threads} == found.keys()


def test_a_line_that_arrives_before_its_checkpoint_links_later(app, synced):
    app.start("transfer")
    thread = synced()
    app.invoke("transfer", "t-1", None)
    head = app.state("transfer").config["configurable"]["checkpoint_id"]
    load(jsonl({"message": "ahead", "thread_id": "t-1", "checkpoint_id": head}))
    assert links(thread)["ahead"][1] is False
    assert links(synced()) == {"ahead": (head, True)}


@on_both_archives
@pytest.mark.slow
def test_two_sources_with_one_thread_id_keep_their_own_lines(app, synced, tmp_path):
    app.start("plain")
    with Application(str(tmp_path / "other.sqlite"), tmp_path) as other:
        other.start("plain")
        ours, theirs = synced(), synced(application=other, name="other")
    keyed = {"order_id": "ORD-7", "time": ours.updated_at}
    load(
        jsonl({"message": "named", "thread_id": "t-1"}, keyed | {"message": "key"}), source="other"
    )
    load(
        jsonl(
            {"message": "either", "thread_id": "t-1"},
            {"message": "placed", "thread_id": "t-1", "checkpoint_id": ours.head_id},
            keyed | {"message": "placed with a key", "checkpoint_id": ours.head_id},
        )
    )
    assert owners() == {
        "named": {theirs},
        "key": {theirs},
        "either": {ours, theirs},
        "placed": {ours},
        "placed with a key": {ours},
    }


@on_both_archives
def test_a_key_that_many_threads_share_links_nothing(app, synced, monkeypatch):
    monkeypatch.setattr(linking, "MAX_THREADS_PER_KEY", 2)
    keys = {"t-1": {"user_id": "u-1", "env": "prod"}, "t-2": {"user_id": "u-1"}, "t-3": {}}
    for thread_id, metadata in keys.items():
        app.graph("plain").invoke({}, app.config(thread_id, shop="north", **metadata))
    time = synced().updated_at
    said = {"shop": "north", "env": "prod", "user_id": "u-1"}
    load(jsonl(*({"message": name, name: value, "time": time} for name, value in said.items())))
    assert {name: len(found) for name, found in owners().items()} == {
        "shop": 0,
        "env": 0,
        "user_id": 2,
    }


@on_both_archives
def test_a_line_about_another_customer_of_one_account_is_not_shown(app, synced):
    for thread_id, user in {"t-1": "u-1", "t-2": "u-2"}.items():
        app.graph("plain").invoke({}, app.config(thread_id, account_id="a-1", user_id=user))
    shared = {"account_id": "a-1", "time": synced().updated_at}
    load(
        jsonl(
            shared | {"message": "second", "userId": "u-2"},
            shared | {"message": "both", "user_id": "u-1", "payee": {"user_id": "u-2"}},
            shared | {"message": "account"},
        )
    )
    assert {name: {t.thread_id for t in found} for name, found in owners().items()} == {
        "second": {"t-2"},
        "both": {"t-1", "t-2"},
        "account": {"t-1", "t-2"},
    }


def test_the_demos_stale_rate_has_its_warning_at_the_look_up(archive, tmp_path):
    seed(tmp_path / "demo.sqlite")
    sync_source(attach(actor=SHELL, address=str(tmp_path / "demo.sqlite")))
    assert load((tmp_path / "demo.jsonl").read_bytes()).bad == 0
    thread = Thread.objects.get(thread_id="ticket-4821")
    found = link_lines(thread, lines_of(thread))
    assert [(link.line.node, link.line.level, link.exact) for link in found] == [
        ("", 20, False),
        ("look_up_order", 20, True),
        ("look_up_rate", 30, True),
        ("issue_refund", 20, True),
        ("escalate", 20, True),
    ]
    warning = found[2]
    start = thread.checkpoint_set.get(checkpoint_id=warning.checkpoint.checkpoint_id)
    end = thread.checkpoint_set.get(parent_id=start.checkpoint_id)
    assert start.time < warning.line.time < end.time
    assert warning.line.message == "Using a GBP/USD rate that was cached 3 days ago"


def steps_shown(thread):
    """For each message, the nodes of the step under which it is shown."""
    steps = steps_of(thread)
    found = link_lines(thread, lines_of(thread))
    return {link.line.message: steps[link.step_in(steps)].summary["nodes"] for link in found}


def test_a_line_with_only_a_thread_and_a_time_is_under_the_node_that_was_running(app, synced):
    lines = []

    def say(text):
        lines.append({"message": text, "thread_id": "t-1", "time": dt.datetime.now(dt.UTC)})

    def node(name):
        return lambda state: time.sleep(0.002) or say(name) or time.sleep(0.002)

    graph = bank.line(classify=node("classify"), price=node("price"), pay=node("pay")).compile()
    app.start(graph)
    time.sleep(0.002)
    say("between turns")
    first_turn = list(lines)
    app.start(graph)
    load(jsonl(first_turn[0], *(line | {"level": "WARNING"} for line in first_turn[1:])))
    thread = synced()
    assert steps_shown(thread) == {
        "classify": ["classify"],
        "price": ["price"],
        "pay": ["pay"],
        "between turns": ["pay"],
    }
    titles = [f["title"] for f in Api().get(f"threads/{thread.pk}/findings/")[1]["results"]]
    assert "price logged WARNING (linked by time)" in titles
    assert "The application logged WARNING (linked by time)" in titles


def test_a_time_that_was_cut_short_goes_to_the_node_that_it_names_or_that_ran_longest(app, synced):
    app.start(bank.line(classify=saying("a"), price=saying("b")).compile())
    thread, second = synced(), dt.datetime(2026, 3, 4, 9, 14, 2, tzinfo=dt.UTC)
    saved = thread.checkpoint_set.order_by("checkpoint_id")
    for checkpoint, micro in zip(saved, (100_000, 101_000, 120_200, 900_000), strict=True):
        saved.filter(pk=checkpoint.pk).update(time=second.replace(microsecond=micro))
    cut = {"thread_id": "t-1", "time": second.replace(microsecond=120_000)}
    whole = cut | {"time": second}
    named = whole | {"message": "named", "node": "classify"}
    load(jsonl(cut | {"message": "ms"}, whole | {"message": "s"}, named))
    assert steps_shown(thread) == {"ms": ["price"], "s": ["price"], "named": ["classify"]}


@on_both_archives
def test_of_two_threads_with_one_id_a_line_goes_to_the_one_at_work(app, synced, tmp_path):
    app.start("plain")
    with Application(str(tmp_path / "other.sqlite"), tmp_path) as other:
        other.start("plain")
        ours, theirs = synced(), synced(application=other, name="other")
    earlier = ours.started_at - 10 * MARGIN
    Thread.objects.filter(pk=theirs.pk).update(started_at=earlier, updated_at=earlier)
    line = {"thread_id": "t-1", "time": ours.updated_at}
    load(jsonl(line | {"message": "ours"}, line | {"message": "theirs", "time": earlier}))
    load(jsonl(line | {"message": "late"}), source="other")
    assert owners() == {"ours": {ours}, "theirs": {theirs}, "late": {theirs}}


def test_the_first_row_of_a_timelines_window_has_the_lines_of_its_node(app, synced, monkeypatch):
    monkeypatch.setattr(timeline, "WINDOW", 2)
    app.start(bank.line(classify=saying("a"), price=saying("b"), pay=saying("c")).compile())
    thread = synced()
    *_, classify, price, _ = thread.checkpoint_set.order_by("checkpoint_id")
    during = classify.time + (price.time - classify.time) / 2
    load(jsonl({"message": "stale", "thread_id": "t-1", "time": during}))
    window = timeline.Timeline(thread, steps_of(thread), thread.head, lines=lines_of(thread))
    assert [(row.title, len(row.lines)) for row in window.rows] == [("price", 1), ("pay", 0)]
