import datetime as dt
import html
import re

import pytest
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st
from langgraph.graph import START, StateGraph

from tests.support import bank
from tests.support.api import Api
from tests.support.apps import REPOSITORY
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from timetravel.archive.history import Steps
from timetravel.audit.events import SHELL
from timetravel.formats.channels import graph_path
from timetravel.formats.rows import Key
from timetravel.models import Checkpoint, Review, Thread
from timetravel.pages import step_url
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source
from timetravel.threads.actions import mark_complaint
from timetravel.threads.timeline import WINDOW, Timeline
from timetravel.threads.tracks import lay_out
from timetravel.threads.views.detail import TABS


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.content.decode())).split())


def listed(client, **query):
    return [
        thread.thread_id
        for thread in Thread.objects.order_by("thread_id")
        if f'href="{thread.get_absolute_url()}' in client.get("/threads/", query).content.decode()
    ]


@pytest.fixture
def corpus(archive, tmp_path):
    copy = tmp_path / "corpus.sqlite"
    copy.write_bytes((REPOSITORY / "tests/corpus/stores/1.3.6/store.sqlite").read_bytes())
    sync_source(attach(actor=SHELL, address=str(copy)))
    return lambda thread_id: Thread.objects.get(thread_id=thread_id)


def kind_of(summary):
    return repr({name: value for name, value in summary.items() if name != "size"})


@pytest.mark.slow
def test_every_kind_of_step_and_review_of_the_corpus_renders_with_its_text_escaped(corpus):
    client = signed_in("admin")
    pages = [review.get_absolute_url() for review in Review.objects.all()]
    # The turns of a long chat are all alike, so one step of each kind in a thread is enough.
    kinds = {
        (found.thread_id, graph_path(found.ns), found.origin, kind_of(found.summary)): found
        for found in Checkpoint.objects.select_related("thread").order_by("checkpoint_id")
    }
    for checkpoint in kinds.values():
        inner = checkpoint.ns and checkpoint.step == 1
        tabs = TABS if checkpoint.key == checkpoint.thread.head or inner else ("changes",)
        pages += [
            checkpoint.thread.get_absolute_url() + step_url(checkpoint.key, tab) for tab in tabs
        ]
    for url in pages:
        response = client.get(url)
        assert (url, response.status_code) == (url, 200)
        assert b"<script>" not in response.content and b"<img src=x" not in response.content
    state = words(client.get(corpus("rich-values").get_absolute_url(), {"tab": "state"}))
    for shown in (
        "19.990 Decimal",
        "2024-02-29 date",
        "<script>alert('x')",
        "before\\u0000after",
        "{{ 7*7 }}",
    ):
        assert shown in state
    assert "Reconstructed" in words(client.get(corpus("delta-chat").get_absolute_url()))
    assert "charge failed ServiceDownError" in words(
        client.get(corpus("failed").get_absolute_url())
    )


@on_both_archives
def test_a_pasted_id_opens_its_thread_or_checkpoint(corpus):
    client, thread = signed_in("viewer"), corpus("linear")
    for pasted in ("linear", "  linear\n", '"linear"'):
        assert client.get("/threads/", {"q": pasted})["Location"] == thread.get_absolute_url()
    for thread_id in (" two  spaces ?#%& ", "会话-一号", "tenant/42/order/7"):
        assert (
            client.get("/threads/", {"q": thread_id})["Location"]
            == corpus(thread_id).get_absolute_url()
        )
    inner = corpus("nested-open").checkpoint_set.exclude(ns="").first()
    found = client.get("/threads/", {"q": inner.checkpoint_id.upper()})["Location"]
    assert found == corpus("nested-open").get_absolute_url() + step_url(inner.key)
    assert "fan-out-two-runs" in words(client.get("/threads/", {"q": "OUT-TWO"}, follow=True))
    assert "No thread matches" in words(client.get("/threads/", {"q": "zz\x00%"}))


def test_threads_are_filtered_by_status_source_and_time(reviews):
    reviews.pause("transfer", "a")
    reviews.pause("approval", "b")
    reviews.app.start("plain", "c")
    reviews.sync()
    long_ago = timezone.now() - dt.timedelta(days=10)
    Thread.objects.filter(thread_id="c").update(updated_at=long_ago)
    client, day = signed_in("viewer"), long_ago.date().isoformat()
    assert listed(client, status="paused") == ["a"]
    assert listed(client, source="bank", period="168h") == ["a", "b"]
    assert listed(client, since=day, until=day) == ["c"]
    assert client.get("/threads/", {"since": "soon"}).status_code == 400


def test_the_api_filters_by_times_and_refuses_an_ambiguous_date(reviews):
    written = reviews.pause("transfer").thread.updated_at.isoformat()
    api = Api("viewer")
    for query, count in (
        ({"since": written}, 1),
        ({"until": written}, 0),
        ({"since": "0001-01-01T00:00+05:00"}, 1),
        ({"thread_id": ""}, 0),
    ):
        assert (query, len(api.get("threads/", **query)[1]["results"])) == (query, count)
    status, reply = api.get("threads/", since="01/02/2026")
    assert (status, reply["field"]) == (400, "since")


def test_a_filtered_list_offers_a_suite_and_a_refused_note_keeps_the_reference(reviews):
    thread, client = reviews.pause("transfer").thread, signed_in("admin")
    assert "Build a suite" in client.get("/threads/", {"status": "paused"}).text
    assert "Build a suite" not in client.get("/threads/").text
    mark_complaint(actor=SHELL, thread=thread, reference="C-1")
    sent = {"action": "thread", "text": " ", "reference": "", "was": ""}
    refused = client.post(f"{thread.get_absolute_url()}notes/", sent)
    assert refused.status_code == 400 and 'name="reference" value="C-1"' in refused.text


def test_subgraphs_nest_under_the_step_that_they_made(corpus):
    thread = corpus("nested-answered")
    rows = [(row.depth, row.title) for row in Timeline(thread, Steps(thread), thread.head).rows]
    assert [row for row in rows if row[1] not in ("Input", "Start")] == [
        (0, "prepare"),
        (0, "middle"),
        (1, "brief"),
        (1, "inner"),
        (2, "collect"),
        (2, "confirm"),
        (0, "report"),
    ]


def test_a_long_wait_is_collapsed_and_the_head_is_marked(reviews):
    reviews.app.start("plain")
    reviews.sync()
    thread = reviews.thread()
    thread.checkpoint_set.filter(step=3).update(time=timezone.now() + dt.timedelta(hours=2))
    rows = Timeline(thread, Steps(thread), thread.head).rows
    assert [(row.waited, row.is_head) for row in rows] == [("", False)] * 3 + [("2 h", True)]


def test_checkpoints_on_different_branches_can_be_compared(corpus):
    thread = corpus("fork-nested")
    original = thread.checkpoint_set.filter(step=4).order_by("checkpoint_id").first()
    url = thread.get_absolute_url() + step_url(thread.head, base=original.key)
    assert "topic was TEA now second fork" in words(signed_in("viewer").get(url))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=30))
def test_every_branch_is_drawn_as_an_unbroken_line_to_its_parent(picks):
    nodes = [(f"n{at}", f"n{pick % (at + 1)}" if at else "") for at, pick in enumerate(picks)]
    tracks, order = lay_out(nodes, nodes[-1][0]), [node for node, _ in nodes]
    assert tracks[order[-1]].column == 0
    for node, parent in nodes:
        if parent not in ("", node):
            column, start = tracks[node].column, tracks[parent]
            assert column == start.column or column in start.forks
            between = [
                tracks[other] for other in order[order.index(parent) + 1 : order.index(node)]
            ]
            assert all(
                column in track.above & track.below and track.column != column for track in between
            )


@pytest.mark.slow
def test_a_long_thread_loads_in_windows_with_no_more_queries_than_a_short_one(
    reviews, django_assert_max_num_queries
):
    builder = StateGraph(bank.Transfer).add_node(
        "count", lambda state: {"attempts": state["attempts"] - 1}
    )
    builder.add_edge(START, "count").add_conditional_edges(
        "count", lambda s: "count" if s["attempts"] else "__end__"
    )
    client, counts = signed_in("viewer"), []
    for thread_id, steps in (("short", 3), ("long", 400)):
        reviews.app.start(builder.compile(), thread_id, attempts=steps)
        reviews.sync()
        url = reviews.thread(thread_id).get_absolute_url()
        with django_assert_max_num_queries(50) as queries:
            response = client.get(url)
        counts.append(len(queries))
    assert counts[1] <= counts[0]
    assert response.content.count(b'<li id="step-') == WINDOW
    assert f"{401 - WINDOW} earlier" in words(response)
    first = Key("", reviews.thread("long").checkpoint_set.get(step=-1).checkpoint_id)
    assert f"{401 - WINDOW} later" in words(client.get(url + step_url(first)))


def test_a_cut_value_says_so_and_secrets_in_metadata_stay_out(reviews):
    thread = reviews.pause("transfer", note="word " * 2000 + "THE END").thread
    client, url = signed_in("admin"), thread.get_absolute_url()
    assert "6,007 more characters not shown" in words(client.get(url, {"tab": "state"}))
    assert "THE END" in words(client.get(url, {"tab": "state", "all": "1"}))
    for page in ("/threads/", "/reviews/", "/reviews/1/", f"{url}?tab=metadata"):
        assert b"sk-planted-secret" not in client.get(page).content
