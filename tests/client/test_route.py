import json

import pytest
from django.test import Client
from drf_spectacular.generators import SchemaGenerator
from jsonschema import validate
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from tests.support.api import as_json_schema
from tests.support.archives import on_both_archives
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.formats import wire
from timetravel.models import AuditEntry, Source, Thread
from timetravel.runner.checkpoints import checkpoint_row, write_rows


@pytest.fixture
def post(archive):
    token = create_token(actor=SHELL, name="agent", role="engineer")
    client = Client(headers={"Authorization": f"Bearer {token}"})

    def send(body, **extra):
        data = body if isinstance(body, bytes) else json.dumps(body)
        reply = client.post("/api/v1/push/", data, content_type="application/json", **extra)
        return reply.status_code, reply.json()

    return send


def body(thread_id="t-1"):
    serde, checkpoint = JsonPlusSerializer(), empty_checkpoint()
    row = checkpoint_row(serde, (thread_id, "", ""), checkpoint, {"step": 0})
    place = (thread_id, "", checkpoint["id"])
    (write,) = write_rows(serde, place, [("a", 1)], "task", "", ranked=True)
    rows = {"checkpoints": [wire.dump(row, wire.KEEP)], "writes": [wire.dump(write, wire.KEEP)]}
    return {"source": "agent", **rows, "whole": [thread_id]}


@on_both_archives
def test_any_thread_id_is_archived_once_in_a_source_made_on_first_use(post):
    sent = body("a\x00b\ud800" + "é" * 4000)
    assert post(sent) == (200, {"checkpoints": 1, "writes": 1, "held": []})
    assert post(sent) == (200, {"checkpoints": 0, "writes": 0, "held": []})
    assert Thread.objects.get(source__kind="push").thread_id == sent["whole"][0]
    assert AuditEntry.objects.filter(event="source.attached").count() == 1


def test_a_malformed_body_is_refused_and_nothing_of_it_is_kept(post):
    good = body()
    bodies = [b"", b"{", b"[]", b"[" * 100_000, b'{"source": "a", "source": "b"}', b"\xff"]
    bodies += [good | {name: wrong} for name in [*good, "deleted"] for wrong in (None, 7, [7], {})]
    bodies += [good | {"source": ""}, good | {"extra": 1}, good | {"report": {"calls": 1}}]
    figures = dict.fromkeys(["calls", "p50_ms", "p99_ms", "unsent"], float("nan"))
    bodies += [good | {"report": figures}, good | {"whole": ["t"] * (wire.MAX_THREADS + 1)}]
    for name in ("checkpoints", "writes"):
        (row,) = good[name]
        changes = [{key: wrong} for key in row for wrong in (1.5, [], True)]
        changes += [{"extra": 1}, {"checkpoint_id": ""}, {"ns": "é" * 1001}]
        bodies += [good | {name: [row | change]} for change in changes]
    for change in ({"idx": 2**31}, {"value": {"codec": "json", "data": "not base64"}}):
        bodies.append(good | {"writes": [good["writes"][0] | change]})
    assert [sent for sent in bodies if post(sent)[0] != 400] == []
    assert not Source.objects.exists()


def test_each_size_limit_is_refused_by_name(post, monkeypatch):
    status, reply = post(b"{}", CONTENT_LENGTH=str(wire.MAX_REQUEST_BYTES + 1))
    assert (status, "128 MiB" in reply["detail"]) == (413, True)
    status, reply = post(b'{"writes": [' + b"[]," * 600_000 + b"[]]}")
    assert (status, "elements" in reply["detail"]) == (413, True)
    monkeypatch.setattr(wire, "MAX_VALUE_BYTES", 10)
    status, reply = post(body())
    assert (status, "checkpoints[0]: a value is larger" in reply["detail"]) == (400, True)


def test_a_paused_source_takes_nothing(post):
    Source.objects.create(name="agent", kind="push", paused=True)
    assert (post(body())[0], Thread.objects.count()) == (409, 0)


def test_the_openapi_document_describes_the_request_and_the_reply(post):
    document = as_json_schema(SchemaGenerator().get_schema(public=True))
    route, sent = document["paths"]["/api/v1/push/"]["post"], body()
    sent["checkpoints"][0]["parent_id"] = "parent"
    for value, part in ((sent, route["requestBody"]), (post(sent)[1], route["responses"]["200"])):
        schema = part["content"]["application/json"]["schema"]
        validate(value, schema | {"components": document["components"]})
