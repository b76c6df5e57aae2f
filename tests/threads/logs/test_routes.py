import gzip
import json
import sqlite3
from contextlib import closing

import psycopg
import pytest
from django.db import connection

from tests.support.api import Api
from tests.support.archives import on_both_archives
from tests.threads.logs.lines import AT
from timetravel.models import LogLine

OTLP = "/api/v1/otlp/v1/logs"


@on_both_archives
def test_posted_lines_come_back_in_pages_and_a_retry_adds_nothing(app, synced):
    app.start("plain")
    thread, api = synced(), Api("engineer")
    line = {"time": AT, "thread_id": "t-1", "level": "info", "msg": "again"}
    warning = line | {"level": "warn", "checkpoint_id": thread.head_id, "order_id": "ORD-7"}
    body = {"lines": [line, line, 7, line, line, warning]}
    bad = {"bad": 1, "bad_lines": [{"line": 3, "reason": "it is not an object"}]}
    assert api.post("logs/", body) == (200, {"added": 5, "known": 0} | bad)
    assert api.post("logs/", body["lines"]) == (200, {"added": 0, "known": 5} | bad)

    page, found = api.get(f"threads/{thread.pk}/logs/", limit=2)[1], []
    while found.extend(page["results"]) or page["next"]:
        page = api.client.get(page["next"]).json()
    assert [line["link"] for line in found] == ["inferred"] * 4 + ["exact"]
    assert len({line["id"] for line in found}) == 5
    (only,) = api.get(f"threads/{thread.pk}/logs/", level="warning")[1]["results"]
    assert (only["time"], only["level"], only["checkpoint_id"]) == (AT, "WARNING", thread.head_id)
    assert api.get(f"threads/{thread.pk}/logs/", level="loud")[0] == 400


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"line": []}, 400),
        ({"lines": [], "sorce": "a"}, 400),
        ({"lines": [], "timezone": "../x"}, 400),
        ([{"message": "no time"}], 400),
        ([{}] * 10_001, 413),
    ],
)
def test_an_unusable_body_is_refused(archive, body, status):
    assert Api().post("logs/", body)[0] == status


def test_otlp_as_json_keeps_hex_ids_and_reports_what_it_rejects(archive):
    attributes = [
        {"key": "thread.id", "value": {"intValue": "7"}},
        {"key": "gen_ai.conversation.id", "value": {"stringValue": "t-1"}},
        {"key": "level", "value": {"stringValue": "debug"}},
    ]
    record = {"timeUnixNano": "1772615642000000000", "severityNumber": 14, "traceId": "ab" * 16}
    record |= {"body": {"stringValue": "stale"}, "attributes": attributes}
    export = {"resourceLogs": [{"scopeLogs": [{"logRecords": [record, {"timeUnixNano": 5}]}]}]}
    data = gzip.compress(json.dumps(export).encode())
    reply = Api().client.post(OTLP, data, "application/json", headers={"Content-Encoding": "gzip"})
    assert reply.json()["partialSuccess"]["rejectedLogRecords"] == "1"
    line = LogLine.objects.get()
    assert (line.message, line.level, line.thread_id) == ("stale", 30, "t-1")
    assert line.fields == {"thread.id": 7, "level": "debug", "trace_id": "ab" * 16}


@pytest.mark.parametrize(
    ("data", "kind", "encoding", "status"),
    [
        (b"\xff\xff", "application/x-protobuf", "identity", 400),
        (b'{"lines": []}', "application/json", "identity", 400),
        (b"not gzip", "application/json", "gzip", 400),
        (gzip.compress(b" " * 17 * 2**20, 1), "application/json", "gzip", 413),
        (b"words", "text/plain", "identity", 415),
    ],
    ids=["protobuf", "json", "gzip", "large", "text"],
)
def test_otlp_refuses_what_is_not_an_export(archive, data, kind, encoding, status):
    reply = Api().client.post(OTLP, data, kind, headers={"Content-Encoding": encoding})
    assert reply.status_code == status


def test_otlp_records_that_differ_by_nanoseconds_are_both_kept(archive):
    for time in ("1772615642000000100", "1772615642000000200", "1772615642000000200"):
        record = {"timeUnixNano": time, "body": {"stringValue": "again"}}
        export = {"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}
        Api().client.post(OTLP, export, "application/json")
    assert LogLine.objects.count() == 2


def test_a_posted_line_is_read_inside_its_wrapper(archive):
    Api().post("logs/", [{"date": 1772615642.5, "log": f"{AT} ERROR failed thread_id=t-1\n"}])
    assert LogLine.objects.values_list("level", "thread_id").get() == (40, "t-1")


@pytest.mark.parametrize("archive", ["postgres"], indirect=True)
@pytest.mark.parametrize(
    ("route", "body"), [("otlp/v1/logs", {}), ("logs/", []), ("push/", {"source": "bank"})]
)
def test_a_sender_is_asked_to_try_again_when_the_archive_is_lost(archive, route, body):
    client = Api().client
    with psycopg.connect(archive) as other:
        other.execute(
            "SELECT pg_terminate_backend(%s, 9000)", [connection.connection.info.backend_pid]
        )
    reply = client.post(f"/api/v1/{route}", body, "application/json")
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "2")
    connection.close()
    assert client.post(f"/api/v1/{route}", body, "application/json").status_code == 200


def test_a_sender_is_asked_to_try_again_while_the_archive_is_locked(archive):
    client, lines = Api().client, [{"time": AT, "message": "kept"}]
    connection.cursor().execute("PRAGMA busy_timeout = 0")
    with closing(sqlite3.connect(connection.settings_dict["NAME"])) as other:
        other.execute("BEGIN IMMEDIATE")
        reply = client.post("/api/v1/logs/", lines, "application/json")
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "2")
    assert client.post("/api/v1/logs/", lines, "application/json").json()["added"] == 1
