"""An erasure takes what was previewed, nothing of other people's, and can be repeated."""

import re

import pytest
from django.core.management import CommandError

from tests.archive.reading import ingest, thread
from tests.audit.retention.support import TRANSFER, command, erase_thread, tables_with
from tests.audit.retention.test_erasing import upload_copy
from tests.support.api import Api
from tests.support.reviews import signed_in
from tests.threads.logs.lines import jsonl, load
from timetravel.audit.events import SHELL
from timetravel.audit.retention import erasure
from timetravel.audit.retention.holds import lift_hold, place_hold
from timetravel.audit.retention.targets import BusinessKey, target_of
from timetravel.experiments.actions import start_experiment
from timetravel.models import LogLine, Thread
from timetravel.models.audit import RecentErasure
from timetravel.sources.sync import sync_source

pytestmark = pytest.mark.slow

KEY = "user_id=u-40"


def start(app, thread_id, user="u-40"):
    config = app.config(thread_id, user_id=user, account_id="A-1")
    app.graph("plain").invoke(TRANSFER, config, durability="sync")


def left():
    return sorted(Thread.objects.values_list("thread_id", flat=True))


def messages():
    return sorted(LogLine.objects.values_list("message", flat=True))


def by_page():
    client = signed_in("admin")
    page = client.post("/retention/erase/", {"key": KEY}).text
    assert "Erase 2 threads" in page
    form = {"key": KEY, "confirm": "erase", "in_store": "on"}
    form["preview"] = re.search(r'name="preview" value="(.*?)"', page)[1]
    yield
    assert "Preview again" in client.post("/retention/erase/", form).text


def by_api():
    api = Api("admin")
    preview = api.post("erasures/", {"key": KEY, "dry_run": True})[1]["preview"]
    yield
    body = {"key": KEY, "dry_run": False, "in_store": True}
    assert api.post("erasures/", body | {"preview": preview + "x"})[0] == 400
    assert len(api.post("erasures/", body | {"preview": preview})[1]["refused"]) == 2


def by_command():
    preview = re.search(r"--preview (\S+)", command("erase", "--key", KEY, "--dry-run"))[1]
    yield
    with pytest.raises(CommandError, match="2 threads could not be erased"):
        command("erase", "--key", KEY, "--in-store", "--yes", "--preview", preview)


@pytest.mark.parametrize("way", [by_page, by_api, by_command])
def test_what_arrives_or_is_released_after_the_preview_stays(archive, app, way):
    for name in ("one", "two", "held"):
        start(app, name)
    source = ingest(app.address)
    hold = place_hold(actor=SHELL, thread=thread("held"), reason="case 1")
    load(jsonl({"message": "seen", "user_id": "u-40"}))
    next(steps := way())
    lift_hold(actor=SHELL, hold=hold)
    start(app, "late")
    sync_source(source)
    load(jsonl({"message": "unseen", "user_id": "u-40"}, {"message": "own", "thread_id": "one"}))
    next(steps, None)
    assert (left(), messages()) == (["held", "late"], ["unseen"])
    assert {found.config["configurable"]["thread_id"] for found in app.saver.list(None)} == {
        *left()
    }


def test_a_shared_key_takes_no_line_of_another_person(archive, app):
    start(app, "first")
    start(app, "second")
    start(app, "theirs", "u-41")
    ingest(app.address)
    shared = {"account_id": "A-1", "time": thread("first").updated_at}
    load(
        jsonl(
            shared | {"message": "u-40's", "user_id": "u-40"},
            shared | {"message": "u-41's", "user_id": "u-41"},
            shared | {"message": "u-42's, who has no thread", "userId": "u-42"},
            shared | {"message": "of another thread", "thread_id": "elsewhere"},
            shared | {"message": "of the account"},
        )
    )
    assert erase_thread("first").log_lines == 0
    target = target_of(SHELL, BusinessKey.parse(KEY))
    assert erasure.foreseen(target).log_lines == 1
    assert erasure.erase(actor=SHELL, target=target).log_lines == 1
    assert "u-40's" not in messages()
    erase_thread("theirs")
    assert messages() == ["of another thread", "u-42's, who has no thread"]


def test_erasing_an_experiment_leaves_the_real_threads_lines(reviews):
    start(reviews.app, "t-1")
    reviews.sync()
    step = thread().checkpoint_set.get(step=0).checkpoint_id
    tried = start_experiment(actor=SHELL, thread=thread(), checkpoint_id=step, name="replay")
    reviews.drain()
    copy = Thread.objects.get(pk=tried.thread_id)
    assert copy.checkpoint_set.filter(checkpoint_id=step).exists()
    load(
        jsonl(
            {"message": "by step", "checkpoint_id": step},
            {"message": "by key", "user_id": "u-40", "time": copy.updated_at},
            {"message": "the experiment's", "thread_id": copy.thread_id},
        )
    )
    erase_thread(copy.thread_id)
    assert (left(), messages()) == (["t-1"], ["by key", "by step"])
    erase_thread()
    assert messages() == []


@pytest.mark.parametrize("done", [1, 2, 3])
def test_an_erasure_that_was_cut_off_is_finished_by_the_same_command(
    archive, app, monkeypatch, done
):
    for name in ("xqfirst", "xqsecond"):
        start(app, name)
    ingest(app.address, name="bank")
    upload_copy(app)
    arguments = "erase", "xqfirst", "xqsecond", "--source", "bank", "--yes", "--reason", "xqfirst"
    erase_one = erasure._erase_one

    def cut_off(*given):
        if Thread.objects.count() == 4 - done:
            raise KeyboardInterrupt
        erase_one(*given)

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr(erasure, "_erase_one", cut_off)
        command(*arguments)
    command(*arguments)
    assert (left(), tables_with("xqfirst")) == ([], set())
    assert command(*arguments) == "Erased already: 2 threads.\n"


def test_an_erased_id_is_forgotten_after_a_week(archive, app):
    start(app, "t-1")
    ingest(app.address)
    erase_thread()
    RecentErasure.forget_old()
    RecentErasure.objects.update(at=RecentErasure.objects.get().at - RecentErasure.KEPT)
    RecentErasure.forget_old()
    with pytest.raises(CommandError, match="No thread has the ID"):
        command("erase", "t-1", "--yes")
