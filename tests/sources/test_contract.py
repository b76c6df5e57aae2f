"""What every backend does. A new one adds its peer to `PEERS`, and has to pass all of this."""

from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from tests.archive.reading import ingest, picture, report
from tests.sources.peers import PASSWORD, SaverPeer, ServerPeer, Step
from tests.support.dashboards import wait_for
from tests.support.fixtures import application
from timetravel.errors import Invalid, SourceError
from timetravel.models import Review, Source
from timetravel.sources.backends import BACKENDS, open_source
from timetravel.sources.sync import Sync, sync_source


def on_saver(kind, store=None):
    """`store` names the server's fixture, if that is not the kind."""

    @contextmanager
    def opened(request):
        with application(request, store or kind) as app:
            yield SaverPeer(kind, app)

    return opened


def on_server(kind):
    @contextmanager
    def opened(request):
        yield ServerPeer(request.getfixturevalue("shared_server")(kind).emptied())

    return opened


# By the name of the case: the kind of source, and what opens its peer, given pytest's `request`.
PEERS = {
    "sqlite": ("sqlite", on_saver("sqlite")),
    "postgres": ("postgres", on_saver("postgres")),
    "mongodb": ("mongodb", on_saver("mongodb")),
    "mongodb_set": ("mongodb", on_saver("mongodb", "mongodb_set")),
    "langgraph-dev": ("agent_server", on_server("langgraph")),
    "aegra": ("agent_server", on_server("aegra")),
}


@pytest.fixture(params=PEERS)
def peer(request, archive):
    with PEERS[request.param][1](request) as opened:
        yield opened


@pytest.fixture
def follow(peer, request):
    """Attaches the peer and keeps its store open, as the server does, to be synced in turns."""

    def attach():
        source = peer.attach()
        request.addfinalizer((store := open_source(source)).close)
        (sync := Sync(source, store)).run()
        return sync

    return attach


def archived(thread_id):
    return {
        (found["ns"], found["id"]): Step.of(
            found["parent_id"],
            found["values"],
            found["next"],
            [error["node"] for error in found["errors"]],
        )
        for found in report(thread_id)["checkpoints"]
    }


def closures(thread_id):
    found = Review.objects.filter(thread__thread_id=thread_id).order_by("pk")
    return list(found.values_list("title", "closure"))


def test_every_backend_has_a_peer():
    assert {kind for kind, _ in PEERS.values()} == set(BACKENDS)


def test_history_equals_the_peers_own_reading_and_reading_changes_nothing(peer):
    waiting, done, failed, branched = (peer.start("nested") for _ in range(4))
    parallel = peer.start("signoff")
    peer.answer(done, True)
    peer.fail(failed)
    peer.answer(branched, True)
    before_inner = next(
        key[1] for key, step in peer.history(branched).items() if step.next == ["inner"]
    )
    peer.branch(branched, before_inner)
    threads = [waiting, done, failed, branched, parallel]
    contents = list(map(peer.contents, threads))

    source = peer.attach()
    assert (source.kind, source.error, source.capabilities.synced) == (peer.kind, "", True)
    for thread_id in threads:
        assert archived(thread_id) == peer.history(thread_id)
    for thread_id in (waiting, done, parallel):
        asked = [question["value"] for question in report(thread_id)["interrupts"]]
        assert sorted(asked, key=str) == sorted(peer.questions(thread_id), key=str)
    statuses = [report(thread_id)["status"] for thread_id in (waiting, done, failed, parallel)]
    assert statuses == ["interrupted", "done", "failed", "interrupted"]
    assert len({ns for ns, _ in archived(done)}) == 2
    assert [step.parent_id for step in archived(branched).values()].count(before_inner) == 2
    assert any(step.failed == ["confirm"] for step in archived(failed).values())

    first = picture(source)
    assert peer.attach() == source
    assert sync_source(source, full=True).checkpoints == 0
    assert picture(source) == first
    assert list(map(peer.contents, threads)) == contents


def test_later_changes_arrive_and_only_their_threads_are_read(peer, follow, monkeypatch):
    finished, form = peer.start("nested"), peer.start("form")
    peer.answer(finished, True)
    sync = follow()
    wait_for(lambda: sync.run(census=False).unchanged)
    monkeypatch.setattr(sync.store, "rows", rows := Mock(side_effect=sync.store.rows))

    peer.answer(form, "Ada")  # the second question takes the first one's place
    sync.run(census=False)
    assert closures(form) == [("Name?", "answered_elsewhere"), ("Age?", "")]
    new = peer.start("nested")
    peer.answer(form, "36")
    sync.run()
    assert [archived(form), archived(new)] == [peer.history(form), peer.history(new)]
    assert {name for call in rows.call_args_list for name in call.args[0]} == {form, new}


def test_an_unchanged_store_is_not_scanned(peer, follow, monkeypatch):
    peer.start("nested")
    sync, spies = follow(), Mock()
    for scan in ("changed_threads", "census", "rows"):
        getattr(spies, scan).side_effect = getattr(sync.store, scan)
        monkeypatch.setattr(sync.store, scan, getattr(spies, scan))

    def is_idle():  # Postgres may analyse a table at any time, which counts as a change
        spies.reset_mock()
        return sync.run(census=False).unchanged

    wait_for(is_idle)
    assert spies.mock_calls == []


def test_the_watcher_sees_new_pauses_and_deletions(peer, watcher):
    kept = peer.start("form")
    peer.attach()
    watcher.start()
    deleted, last = peer.start("form"), peer.start("form")
    wait_for(lambda: closures(deleted) == closures(last) == [("Name?", "")])
    history = peer.history(deleted)
    peer.delete(deleted)
    wait_for(lambda: closures(deleted) == [("Name?", "deleted")])
    assert (report(deleted)["deleted"], archived(deleted)) == (True, history)
    assert (report(kept)["deleted"], closures(kept)) == (False, [("Name?", "")])


def test_a_wrong_address_gets_one_line_with_no_password(peer):
    for address in peer.wrong_addresses():
        with pytest.raises((SourceError, Invalid)) as raised:
            ingest(address)
        message = str(raised.value)
        assert 0 < len(message) < 400, message
        assert "\n" not in message
        assert PASSWORD not in message
    assert not Source.objects.exists()
