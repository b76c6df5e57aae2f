"""The commands, the API, the pages and the server's tasks."""

import json

import pytest
from django.core.management import CommandError
from django.test import Client
from drf_spectacular.generators import SchemaGenerator
from jsonschema import validate

from tests.archive.reading import ingest, thread
from tests.audit.retention.support import FINAL_STAGE, command, tables_with
from tests.support.reviews import signed_in
from timetravel import conf
from timetravel.accounts.tokens import create_token
from timetravel.audit import tasks
from timetravel.audit.events import SHELL
from timetravel.audit.retention import compaction, rounds
from timetravel.errors import Invalid
from timetravel.models import AuditEntry, Run, Source, Thread
from timetravel.models.audit import Hold, Round


@pytest.fixture
def source(archive, app):
    for thread_id in ("t-1", "t-2"):
        app.start("plain", thread_id)
    return ingest(app.address, name="bank")


def counts():
    return list(Thread.objects.order_by("thread_id").values_list("checkpoint_count", flat=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('preset = "all"', 'retention.preset must be "standard"'),
        ('thin_after_days = "3"', "retention.thin_after_days must be a number"),
        ("thin_after_days = nan", "retention.thin_after_days must be a number"),
        ("final_after_days = -1", "retention.final_after_days must be a number"),
        ("thin_after_days = 31", "must not be less than thin_after_days"),
        ("[retention.stores.a]\nafter_days = 1", "retention.stores.a.action is missing"),
        ('[retention.stores.a]\naction = "prune"', 'stores.a.action must be "trim" or "delete"'),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, message):
    (path := tmp_path / "timetravel.toml").write_text(f"[retention]\n{text}")
    with pytest.raises(Invalid, match=message):
        conf.read_config(path)


@pytest.mark.slow
def test_the_command_plans_holds_and_applies(source, configure):
    planned = command("retention", "plan")
    assert "Retention is off" in planned and "Nothing is due" in planned
    configure(retention=FINAL_STAGE)
    command("retention", "hold", "t-2", "--reason", "case 1")
    command("retention", "hold", "--key", "order_id=ORD-7", "--reason", "case 2")
    with pytest.raises(CommandError, match="Choose a hold with --reason"):
        command("retention", "lift", "t-2")
    lifted = command("retention", "lift", "--key", "order_id=ORD-7", "--reason", "case 2")
    assert lifted == "Lifted 2 legal holds.\n"
    assert command("retention", "holds").split("\t")[1::3] == ["t-2", "case 1\n"]
    planned = command("retention", "apply", "--dry-run")
    assert "Would remove 4 checkpoints and 9 writes of 1 thread" in planned
    assert "Left 1 thread alone. It is under a legal hold." in planned
    assert json.loads(command("retention", "plan", "--json"))["checkpoints"] == 4
    with pytest.raises(CommandError, match="takes no --source"):
        command("retention", "apply", "--source", "other")
    assert counts() == [5, 5]
    assert "The archive takes" in command("retention", "apply")
    assert (counts(), compaction.is_due()) == ([1, 5], False)


def test_the_command_erases_only_when_told_twice(source):
    assert "bank: t-1: 5 checkpoints" in command("erase", "t-1", "--dry-run", "--yes")
    for arguments, message in (
        (["t-1"], "add --yes"),
        (["t-1", "t-3", "--yes"], "No thread has the ID 't-3'"),
        (["--yes"], "either by their IDs or with --key"),
        (["--key", "ORD-7", "--yes"], "NAME=VALUE"),
        (["--key", "order_id=ORD-8", "--yes"], "No thread or log line"),
    ):
        with pytest.raises(CommandError, match=message):
            command("erase", *arguments)
    assert counts() == [5, 5]
    command("retention", "hold", "t-2", "--reason", "case 1")
    with pytest.raises(CommandError, match=r"1 thread could not be erased.*legal hold"):
        command("erase", "--key", "order_id=ORD-7", "--yes")
    assert Thread.objects.get().thread_id == "t-2"


@pytest.mark.slow
def test_the_api_does_the_same_in_the_shapes_that_it_documents(source, configure):
    configure(retention=FINAL_STAGE)
    token = create_token(actor=SHELL, name="ops", role="admin")
    client = Client(headers={"Authorization": f"Bearer {token}"})
    document = SchemaGenerator().get_schema(public=True)
    paths, components = document["paths"], document["components"]

    def call(route, body=None, key=None, status=200):
        method, address = "get" if body is None else "post", f"/api/v1/{route}"
        reply = client.generic(
            method.upper(), address.format(id=key), json.dumps(body), "application/json"
        )
        assert reply.status_code == status, reply.text
        if status in (200, 201):
            shape = paths[address][method]["responses"][str(status)]["content"]["application/json"]
            schema = components["schemas"][shape["schema"]["$ref"].rpartition("/")[2]]
            validate(_without_nulls(reply.json()), _lenient(schema) | {"components": components})
        return reply.json() if reply.content else None

    held, free = thread("t-2").pk, thread().pk
    call("threads/{id}/holds/", {}, held, 400)
    hold = call("threads/{id}/holds/", {"reason": "case 1"}, held, 201)
    assert call("threads/{id}/holds/", {"reason": "case 1"}, held, 201) == hold
    assert call("holds/")["results"] == [hold]
    call("retention/rounds/", {}, status=400)
    planned = call("retention/rounds/", {"dry_run": True})["results"]
    assert (planned[0]["checkpoints"], counts()) == (4, [5, 5])
    assert call("retention/rounds/", {"dry_run": False})["results"] == planned
    assert call("retention/")["last_round"]["results"] == planned
    assert call("retention/compactions/", {"rewrite": False})["result"] == "rewritten"

    call("threads/{id}/erasure/", {"dry_run": False}, held, 409)
    call("erasures/", {"key": "order_id=ORD-7", "dryrun": True}, status=400)
    foreseen = call("erasures/", {"key": "order_id=ORD-7", "dry_run": True})
    erased = call("erasures/", {"key": "order_id=ORD-7", "source_name": "bank", "dry_run": False})
    assert erased == foreseen | {"dry_run": False, "compaction": "rewritten"}
    assert (erased["threads"], erased["refused"][0]["thread"]) == ([free], held)
    call("holds/{id}/lift/", {}, hold["id"], 204)
    assert call("threads/{id}/erasure/", {"dry_run": False}, held)["threads"] == [held]
    assert tables_with("ORD-7") == set()


def _without_nulls(reply):
    return {name: value for name, value in reply.items() if value is not None}


def _lenient(schema):
    """JSON Schema does not know OpenAPI's `nullable`."""
    needed = [name for name in schema["required"] if not schema["properties"][name].get("nullable")]
    return schema | {"required": needed}


def test_an_admin_of_another_source_reaches_nothing(source):
    other = Source.objects.create(name="other", kind="push")
    token = create_token(actor=SHELL, name="local", role="admin", sources=[other])
    client = Client(headers={"Authorization": f"Bearer {token}"})
    command("retention", "hold", "t-2", "--reason", "case 1")

    def post(route, **body):
        return client.post(f"/api/v1/{route}", body, content_type="application/json")

    assert post("retention/rounds/", dry_run=True).status_code == 403
    assert post(f"threads/{thread().pk}/erasure/", dry_run=False).status_code == 404
    assert post(f"holds/{Hold.objects.get().pk}/lift/").status_code == 404
    assert post("erasures/", key="order_id=ORD-7", dry_run=False).json()["refused"] == []
    assert (client.get("/api/v1/holds/").json()["results"], counts()) == ([], [5, 5])


def test_a_page_erases_nothing_without_the_word_and_keeps_what_was_typed(source):
    client, address = signed_in("admin"), f"/threads/{thread().pk}/erase/"
    refused = client.post(address, {"confirm": "yes", "reason": "Request <7>"})
    assert refused.status_code == 400
    assert "Type the word erase" in refused.text and "Request &lt;7&gt;" in refused.text
    assert 'value="yes"' not in refused.text
    assert "Erase 2 threads" in client.post("/retention/erase/", {"key": "order_id=ord-7"}).text
    assert counts() == [5, 5]


def test_only_those_who_place_holds_see_their_reasons(source):
    command("retention", "hold", "t-1", "--reason", "Smith v. Bank")
    pages = [
        signed_in(role).get(thread().get_absolute_url()).text for role in ("viewer", "auditor")
    ]
    assert ["Under a legal hold" in page for page in pages] == [True, True]
    assert ["Smith v. Bank" in page for page in pages] == [False, True]


def test_the_server_works_off_a_backlog_and_then_waits_for_its_hour(source, configure, monkeypatch):
    tasks.apply_when_due()
    assert not Round.objects.exists()
    configure(retention=FINAL_STAGE)
    monkeypatch.setattr(rounds, "BATCH", 1)
    for expected in ([1, 5], [1, 1]):
        tasks.apply_when_due()
        assert counts() == expected
    monkeypatch.setattr(rounds, "run_round", lambda *_, **__: pytest.fail("it is not due"))
    tasks.apply_when_due()
    assert AuditEntry.objects.filter(event="retention.applied", actor="system").count() == 2


def test_compacting_waits_for_a_run_and_then_catches_up(source):
    lease = {"status": "running", "lease_until": "2999-01-01T00:00Z"}
    Run.objects.create(thread=thread("t-2"), live=True, **lease)
    assert "still in the database's files" in command("erase", "t-1", "--yes")
    tasks.compact_when_due()
    assert compaction.is_due()
    Run.objects.update(status="succeeded")
    tasks.compact_when_due()
    assert not compaction.is_due()


def test_a_large_archive_that_an_application_saves_to_is_compacted_only_on_request(
    source, monkeypatch
):
    monkeypatch.setattr(compaction, "MAX_UNASKED_BYTES", 1000)
    assert "were rewritten" in command("erase", "t-1", "--yes")
    Source.objects.create(name="agent", kind=Source.Kind.CHECKPOINTER)
    assert "quiet hour" in command("erase", "t-2", "--yes")
    Round.objects.update(started_at=None)
    tasks.compact_when_due()
    assert compaction.is_due() and "quiet hour" in signed_in("admin").get("/retention/").text
    command("retention", "compact")
    assert not compaction.is_due()
