import datetime as dt
import threading

import pytest
from django.db import connection, transaction
from django.test import Client
from django.utils import timezone
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command

from tests.monitoring.notifications import chat
from tests.monitoring.notifications.receivers import SECRET, at_once, send_all
from tests.runs.live_actions.conftest import Live
from tests.support.apps import REPOSITORY
from tests.support.archives import on_both_archives
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.client import verify_webhook
from timetravel.conf import MaskingConfig
from timetravel.models import Run, Source
from timetravel.models.monitoring import FeedEntry
from timetravel.monitoring.notifications import feed
from timetravel.monitoring.tasks import forget_old
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs.finish import end


def reader(**scope):
    token = create_token(actor=SHELL, name=f"app {scope}", role="application", **scope)
    client = Client(headers={"Authorization": f"Bearer {token}"})
    return lambda route="", **query: client.get(f"/api/v1/feed/{route}", query)


def ended(review):
    """A live run with no review, as an operation is."""
    run = Run.objects.create(kind="decision", live=True, thread=review.thread)
    assert end(run, "cancelled", only=Run.objects.filter(pk=run.pk))
    return run.pk


def runs(reply):
    return [event["data"]["run"] for event in reply.json()["results"]]


def test_an_outcome_has_the_real_keys_and_only_the_new_messages(reviews, deliver, hook, configure):
    deliver(applications={"bank": {"url": hook.url, "secret_env": "HOOK_SECRET"}})
    configure(masking=MaskingConfig(fields=["user_id"], patterns=[r"DE\d{8}"]))
    reviews.load(spec_from_target("tests.monitoring.notifications.chat:graph", REPOSITORY))
    config = reviews.app.config("t-1", user_id="u-7", api_key="sk-planted-secret")
    reviews.app.graph(chat.graph).invoke({"messages": [HumanMessage("Hi", id="hi")]}, config)
    reviews.sync()
    run = reviews.carry_out(reviews.waiting()[0], answer="DE12345678")
    reviews.carry_out(reviews.waiting()[0], answer="Thanks")
    send_all()

    first, second = (verify_webhook(body, headers, SECRET) for _, headers, body in hook.requests)
    data = first["data"]
    assert (first["type"], data["run"], data["status"]) == ("run.ended", run.pk, "succeeded")
    assert (data["thread_id"], data["thread_status"]) == ("t-1", "interrupted")
    assert data["keys"]["user_id"] == "u-7" and "sk-planted" not in str(data)
    assert [(m["role"], m["content"]) for m in data["messages"]] == [
        ("ai", "Refunded to DE12345678")
    ]
    assert [question["value"] for question in data["questions"]] == ["Happy?"]
    assert [message["id"] for message in second["data"]["messages"]] == ["thanks"]
    assert reader()().json()["results"] == [first | {"cursor": 1}, second | {"cursor": 2}]


def test_a_failed_run_is_published_with_its_error(reviews):
    reviews.carry_out(reviews.pause("approval"), answer="crash")
    [event] = reader()().json()["results"]
    assert (event["data"]["status"], event["data"]["messages"]) == ("failed", [])
    assert "that answer makes no sense" in event["data"]["error"]


def test_an_encrypted_threads_entry_is_not_stored_in_the_clear(ask, app, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 32)
    app.saver.serde = EncryptedSerializer.from_pycryptodome_aes()
    ended(ask("Is the diagnosis right?"))
    assert "diagnosis" not in FeedEntry.objects.get().data
    assert "diagnosis" in reader()().text


@on_both_archives
def test_a_fault_in_publishing_never_keeps_a_run_from_ending(ask, monkeypatch):
    def fault(*arguments):
        list(Run.objects.raw("SELECT nonsense"))

    review = ask()
    monkeypatch.setattr(feed, "_message_changes", fault)
    ended(review)
    [event] = reader()().json()["results"]
    assert event["data"]["messages"] is None and event["data"]["problem"]
    monkeypatch.setattr(feed, "append", fault)
    assert Run.objects.get(pk=ended(review)).status == "cancelled"


@pytest.mark.parametrize("archive", ["postgres"], indirect=True)
def test_an_entry_that_commits_late_is_not_skipped(ask):
    slow, quick = (Run.objects.create(live=True, thread=ask(thread_id=n).thread) for n in "ab")
    read, written, commit = reader(), threading.Event(), threading.Event()

    def publish_slowly():
        with transaction.atomic():
            feed.publish_outcome(slow, slow.thread)
            written.set()
            commit.wait(60)
        connection.close()

    writer = threading.Thread(target=publish_slowly)
    writer.start()
    written.wait(60)
    feed.publish_outcome(quick, quick.thread)
    first = read()
    commit.set()
    writer.join(60)
    assert runs(first) == [quick.pk]
    assert runs(read(after=first.json()["cursor"])) == [slow.pk]


@on_both_archives
def test_readers_among_writers_each_see_every_entry_once(ask):
    reviews, sources = [ask(thread_id=name) for name in "abc"], list(Source.objects.all())
    done = []

    def write(review):
        try:
            return [ended(review) for _ in range(5)]
        finally:
            done.append(review)

    def follow():
        cursor, seen = 0, []
        while True:
            last = len(done) == len(reviews)
            page = feed.read(sources, after=cursor, limit=2)
            cursor, seen = page.cursor, seen + [entry.run_id for entry in page.entries]
            if last and not page.more:
                return seen

    one, other, *written = at_once(follow, follow, *(lambda r=r: write(r) for r in reviews))
    assert one == other and sorted(one) == sorted(key for keys in written for key in keys)


def test_a_token_reads_only_its_own_source(ask):
    run = ended(ask())
    Source.objects.create(name="other", kind="push")
    own, other = reader(sources=["bank"]), reader(sources=["other"])
    assert (runs(own()), runs(other())) == ([run], [])
    assert own("pending/", source="bank", thread_id="t-1").json()["pending"] is True
    assert other(source="bank").status_code == 404
    assert other("pending/", source="bank", thread_id="t-1").status_code == 404


def test_bad_cursors_are_refused_and_expired_ones_are_told(ask):
    review, read = ask(), reader()
    keys = [ended(review) for _ in range(3)]
    assert "after=2" in read(limit=2).json()["next"]
    for query in ({"after": 9}, {"after": "x"}, {"after": -1}, {"cursor": 1}, {"limit": 0}):
        assert read(**query).status_code == 400
    long_ago = timezone.now() - dt.timedelta(days=31)
    FeedEntry.objects.filter(run__in=keys[:2]).update(created_at=long_ago)
    forget_old()
    assert [read(after=at).json()["expired"] for at in (0, 1, 2)] == [False, True, False]
    assert runs(read()) == keys[2:]


def test_a_reviewers_edit_of_the_conversation_is_told_apart_from_new_messages(reviews):
    reviews.load(spec_from_target("tests.monitoring.notifications.chat:graph", REPOSITORY))
    said = [HumanMessage("Hi", id="hi"), HumanMessage("Oops", id="oops")]
    reviews.app.invoke(chat.graph, "t-1", {"messages": said})
    reviews.sync()
    edits = {"messages": [{"type": "human", "content": "Hello", "id": "hi"}]}
    reviews.carry_out(reviews.waiting()[0], answer="card", edits=edits)
    data = reader()().json()["results"][0]["data"]
    parts = ("messages", "edited_messages", "removed_messages")
    assert [[message["content"] for message in data[part]] for part in parts] == [
        ["Refunded to card"],
        ["Hello"],
        ["Oops"],
    ]


def test_a_rollback_has_no_review_and_names_the_messages_that_it_took_back(reviews):
    reviews.load(spec_from_target("tests.monitoring.notifications.chat:graph", REPOSITORY))
    for value in ({"messages": ["Hi"]}, Command(resume="card"), Command(resume="Thanks")):
        reviews.app.invoke(chat.graph, "t-1", value)
    reviews.sync()
    live = Live(reviews, reviews.app.saver)
    live.do("rollback", live.before("survey"))
    data = reader()().json()["results"][0]["data"]
    assert (data["kind"], data["status"], data["review"]) == ("operation", "succeeded", None)
    assert (data["messages"], [gone["id"] for gone in data["removed_messages"]]) == ([], ["thanks"])
