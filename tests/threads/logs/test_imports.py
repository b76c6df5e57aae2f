"""Imports that are refused, corrected, listed and undone, and lines that go with their source."""

import datetime as dt
import io
import re

import pytest

from tests.support.api import Api
from tests.support.apps import Application
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from tests.threads.logs.lines import AT, jsonl, load
from timetravel.archive import fulltext
from timetravel.audit.events import SHELL, Actor
from timetravel.audit.log import details_of, find_entries
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.models import LogImport, LogLine, Passage
from timetravel.models.audit import Hold
from timetravel.sources.actions import remove_source
from timetravel.threads.logs.actions import import_file, imports_for, undo_import
from timetravel.threads.logs.links import lines_of


def local(time, hours):
    return f"{time + dt.timedelta(hours=hours):%Y-%m-%d %H:%M:%S.%f}"


def messages():
    return sorted(LogLine.objects.values_list("message", flat=True))


def notes(text, **options):
    file = io.BytesIO(text.encode())
    return " ".join(import_file(actor=SHELL, file=file, filename="app.log", **options).notes)


@pytest.fixture
def thread(app, synced):
    app.start("plain")
    return synced()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (jsonl({"said": "stale", "thread_id": "t-1"}), r"has a message\. Of its fields \(said\)"),
        (f"Date,Host,Said\n{AT},web-1,stale\n", "line 1 has no column for the message"),
        ('{\n"events": []\n}', "it has no time"),
        ("\n", "has no lines"),
    ],
)
def test_a_file_with_no_message_is_refused(archive, text, cause):
    with pytest.raises(Invalid, match=cause):
        load(text)
    assert not LogLine.objects.exists()
    assert not LogImport.objects.exists()


@pytest.mark.parametrize(
    ("hours", "zone", "names"),
    [(2, "+02:00", "thread_id=t-1"), (-8, "-08:00", "order_id=ORD-7"), (5.5, "+05:30", "")],
)
def test_local_times_that_miss_their_thread_are_refused_with_the_offset(thread, hours, zone, names):
    text = (
        f"{local(thread.updated_at, hours)} INFO paid {names or f'checkpoint_id={thread.head_id}'}"
    )
    with pytest.raises(Invalid, match=re.escape(f"seem to be in UTC{zone}")):
        load(text)
    assert not LogLine.objects.exists()
    assert "In " not in notes(text, timezone=f"UTC{zone}")
    assert lines_of(thread).get().time == thread.updated_at


def test_utc_needs_no_zone_even_with_a_late_line_and_can_be_insisted_on(thread):
    on_time, late = (f"{local(thread.updated_at, h)} INFO paid thread_id=t-1\n" for h in (0, 3))
    assert notes(on_time + late) == "UTC was assumed for 2 lines with no time zone."
    assert "3 h after their threads' steps" in notes(late, timezone="UTC")
    assert LogLine.objects.count() == 2


def test_posted_local_times_are_refused_too(thread):
    lines = [{"time": local(thread.updated_at, 1), "message": "paid", "thread_id": "t-1"}]
    status, body = Api().post("logs/", lines)
    assert (status, body["field"], "UTC+01:00" in body["detail"]) == (400, "timezone", True)
    assert Api().post("logs/", {"lines": lines, "timezone": "+01:00"})[1]["added"] == 1


@on_both_archives
def test_importing_again_with_the_zone_corrects_the_lines_and_doubles_none(archive):
    text = "".join(f"2026-03-04 {hour}:00:00 INFO hourly thread_id=t-1\n" for hour in (10, 11, 11))
    assert "No thread of theirs is archived" in notes(text)
    assert "The time of 3 lines already held was corrected" in notes(text, timezone="Europe/Paris")
    assert load(text).added == load(text, timezone="+01:00").corrected == 0
    assert [line.time.hour for line in LogLine.objects.order_by("pk")] == [9, 10, 10]
    assert [each.line_count for each in imports_for(SHELL)] == [3, 0]


def test_a_line_that_an_older_archive_knows_by_its_corrected_time_is_not_doubled(archive):
    load("2026-03-04 09:00:00Z INFO paid")  # the digest that it had when imported with its zone
    assert load("2026-03-04 10:00:00 INFO paid", timezone="+01:00").known == 1


@pytest.mark.parametrize("sources", [("", "bank"), ("bank", "")])
def test_importing_again_with_or_without_the_source_doubles_nothing(thread, sources):
    for source in sources:
        load(jsonl({"message": "paid", "thread_id": "t-1"}), source=source)
    assert lines_of(thread).count() == 1


@on_both_archives
def test_undoing_an_import_deletes_only_what_it_added_and_is_audited(archive):
    first, longer = jsonl({"message": "kept"}), jsonl({"message": "kept"}, {"message": "wrong"})
    load(first), load(longer), load(longer)
    api = Api("engineer")
    newer, _ = api.get("log-imports/")[1]["results"]
    assert (newer["file"], newer["lines"], newer["undone_at"]) == ("app.log", 1, None)
    assert api.post(f"log-imports/{newer['id']}/undo/", {}) == (200, {"deleted": 1})
    assert api.post(f"log-imports/{newer['id']}/undo/", {})[0] == 409
    assert (messages(), fulltext.matching(["wrong"]).exists()) == (["kept"], False)
    (entry,) = find_entries(event="logs.import_undone")
    assert details_of(entry).items() >= {"import": newer["id"], "log_lines": 1}.items()
    assert load(longer).added == 1


def test_an_import_with_lines_under_a_hold_is_not_undone(thread):
    load(jsonl({"message": "evidence", "thread_id": "t-1"}, {"message": "other"}))
    Hold.objects.create(thread=thread, reason="a dispute")
    with pytest.raises(Conflict, match="legal hold"):
        undo_import(actor=SHELL, key=LogImport.objects.get().pk)
    assert messages() == ["evidence", "other"]


def test_only_who_may_read_and_push_to_its_sources_undoes_an_import(thread):
    load(jsonl({"message": "anywhere"}))
    load(jsonl({"message": "theirs", "timetravel_source": "other"}), source="bank")
    anywhere, mixed = LogImport.objects.order_by("pk")
    assert Api("agent").post(f"log-imports/{anywhere.pk}/undo/", {})[0] == 403
    scoped = Actor("user:9", "Sam", frozenset(), frozenset({("engineer", thread.source_id)}))
    assert list(imports_for(scoped)) == [mixed]
    with pytest.raises(Forbidden):
        undo_import(actor=scoped, key=mixed.pk)
    assert LogLine.objects.count() == 2


def test_the_page_lists_an_import_and_undoes_it_once(archive):
    load(jsonl({"message": "wrong"}))
    client = signed_in("engineer")
    (action,) = re.findall(r'action="(/log-imports/[^"]+)"', client.get("/logs/upload/").text)
    assert "1 line deleted" in client.post(action, follow=True).text
    again = client.post(action, follow=True).text
    assert ("already undone" in again, "Undone by" in again, action in again) == (True, True, False)


def test_the_command_lists_and_undoes(dashboard, tmp_path):
    (tmp_path / "app.jsonl").write_text(jsonl({"message": "wrong"}))
    dashboard.run("logs", "import", "app.jsonl")
    key, name, *_ = dashboard.run("logs", "list").stdout.splitlines()[1].split()
    assert (name, dashboard.run("logs", "undo", key).stdout) == ("app.jsonl", "Deleted 1 line.\n")
    assert "No import has the ID 99" in dashboard.run("logs", "undo", "99").stderr


@on_both_archives
@pytest.mark.slow
def test_a_removed_source_takes_its_lines_and_leaves_those_of_others(app, synced, tmp_path):
    app.start("plain")
    app.graph("plain").invoke({}, app.config("t-2", user_id="u-2"))
    with Application(str(tmp_path / "other.sqlite"), tmp_path) as other:
        other.start("plain")
        ours, theirs = synced(), synced(application=other, name="other")
    named = jsonl({"message": "named", "thread_id": "not archived"})
    load(named, source="bank")
    load(
        jsonl(
            {"message": "by thread", "thread_id": "t-2"},
            {"message": "by checkpoint", "thread_id": "t-1", "checkpoint_id": ours.head_id},
            {"message": "by key", "user_id": "u-2", "time": ours.updated_at},
            {"message": "shared", "thread_id": "t-1"},
            {"message": "theirs", "checkpoint_id": theirs.head_id},
            {"message": "waiting", "thread_id": "t-9"},
        )
    )
    remove_source(actor=SHELL, source=ours.source)
    assert messages() == ["shared", "theirs", "waiting"]
    assert Passage.objects.exclude(line=None).count() == 3
    assert details_of(find_entries(event="source.removed").get())["log_lines"] == 4
    assert [each.line_count for each in imports_for(SHELL)] == [3]
    assert not lines_of(synced("t-2")).exists()
    assert load(named, source="bank").added == 1
