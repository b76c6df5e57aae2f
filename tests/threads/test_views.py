"""What holds for the conversation, the blame and the diagram alike."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.support.apps import REPOSITORY
from tests.support.archives import on_both_archives
from tests.support.browsers import serious_violations, sign_in
from tests.threads.graphs import OPENING, agent, chatter
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.events import SHELL
from timetravel.models import Thread
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source
from timetravel.threads.blame import Blame
from timetravel.threads.conversation import conversation_at
from timetravel.threads.diagram import diagram_at


@pytest.mark.parametrize("version", ["0.1.19", "0.2.76", "1.3.6", "js"])
def test_every_thread_of_the_corpus_is_explained(archive, tmp_path, version):
    store = shutil.copy(REPOSITORY / f"tests/corpus/stores/{version}/store.sqlite", tmp_path)
    sync_source(attach(actor=SHELL, address=store))
    chats = {}
    for thread in Thread.objects.exclude(head_id=""):
        history = ArchivedHistory(thread)
        blame = Blame(history, thread.head)
        for last in blame.overview(history.state(thread.head).values):
            newest = blame.of_field(last.name, limit=1).versions[0]
            assert (newest.step, newest.author) == (last.step, last.author), thread.thread_id
        chat = chats[thread.thread_id] = conversation_at(history, history.stored(thread.head))
        for turn in chat.turns:
            assert blame.of_message(chat.name, turn.reference).versions, thread.thread_id
        diagram = diagram_at(history, thread.head)
        reached = {edge.target for edge in diagram.edges if edge.taken} | {"__start__"}
        visited = {node.name for node in diagram.nodes if node.visits}
        assert diagram.gaps or visited <= reached, thread.thread_id
    turns = chats["chat"].turns
    assert {turn.role for turn in turns} >= {"human", "ai"}
    calls = [call.status for turn in turns for call in turn.calls]
    assert calls == ([] if version == "js" else ["answered"])


@pytest.mark.slow
@on_both_archives
def test_a_longer_thread_takes_no_more_queries(reader, django_assert_max_num_queries):
    counts = []
    for length in (40, 130):
        reader.run(chatter, {"left": length}, f"t-{length}")
        counts.append([])
        for view, query in (
            ("conversation", {}),
            ("diagram", {}),
            ("blame", {}),
            ("blame", {"field": "messages"}),
            ("blame", {"field": "messages", "message": f"ai-{length - 7}"}),
        ):
            with django_assert_max_num_queries(40) as queries:
                reader.get(view, **query)
            counts[-1].append(len(queries))
    assert all(long <= short for short, long in zip(*counts, strict=True)), counts


def test_a_bad_request_is_told_what_is_wrong(reader):
    base = f"threads/{reader.run(agent, OPENING).pk}"
    for view in ("conversation", "blame", "diagram"):
        assert reader.api.get(f"{base}/{view}/", checkpoint_id="nope")[0] == 404
    for view, query, field in (
        ("conversation", {"field": "nope"}, "field"),
        ("conversation", {"limit": 0}, "limit"),
        ("blame", {"message": "plan"}, "field"),
    ):
        status, reply = reader.api.get(f"{base}/{view}/", **query)
        assert (status, reply["field"]) == (400, field)


def test_clicks_lead_from_a_message_to_its_node_on_accessible_pages(reader, dashboard, page):
    thread = reader.run(agent, OPENING)
    dashboard.serve()
    sign_in(page, dashboard.link)
    page.goto(f"{dashboard.url}{thread.get_absolute_url()}?tab=conversation")
    page.evaluate("window.notReloaded = true")
    expect(page.locator(".chat")).to_contain_text("on its way")
    assert serious_violations(page) == []
    page.get_by_role("link", name="Who wrote this?").last.click()
    expect(page.locator(".versions")).to_contain_text("Set by answer")
    assert serious_violations(page) == []
    page.locator("#tab-diagram").click()
    page.get_by_role("link", name="plan: ran once").click()
    expect(page.locator(".box.is-current")).to_contain_text("plan")
    expect(page.locator(".box.is-next")).to_contain_text("tools")
    assert serious_violations(page) == []
    assert page.evaluate("window.notReloaded")
