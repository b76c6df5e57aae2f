import hashlib
import io
import json
import zipfile

import pytest
import zstandard
from django.core.management import CommandError, call_command
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import SecretStr

from tests.audit.support import AUDITOR, SECRET, attached, body, findings, recorded
from tests.corpus.test_corpus import histories, store_for
from tests.support import archives
from tests.support.apps import on_both_stores
from tests.support.dashboards import Dashboard
from tests.support.reviews import signed_in
from timetravel.audit.bundles import ROWS, reader
from timetravel.audit.bundles.actions import bundle_file, import_bundle
from timetravel.audit.bundles.reader import open_bundle, verify_bundle
from timetravel.audit.events import SHELL, Event
from timetravel.audit.seals.actions import seal
from timetravel.audit.seals.digests import leaves_of
from timetravel.audit.signatures import public_key, signed
from timetravel.conf import MaskingConfig
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.models import Checkpoint, Review, Run, Source, Thread
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source
from timetravel.threads.logs.entries import read_entry
from timetravel.threads.logs.links import lines_of
from timetravel.threads.logs.storage import store_lines
from timetravel.threads.logs.times import Clock


def made(thread, actor=SHELL, unmasked=False):
    with bundle_file(
        actor=actor, thread=thread, reveal="court order" if unmasked else None
    ) as file:
        return file.read()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        return {name: file.read(name) for name in file.namelist()}


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return data.getvalue()


def signed_again(members):
    """As whoever holds the key could."""
    manifest = json.loads(members.pop("manifest.json"))
    manifest["files"] = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    del manifest["signature"]
    return members | {"manifest.json": json.dumps(signed(manifest))}


def verified(data, **options):
    with open_bundle(io.BytesIO(data), "b.zip") as bundle:
        return " ".join(verify_bundle(bundle, **options))


def imported(data, **options):
    return import_bundle(actor=SHELL, file=io.BytesIO(data), filename="b.zip", **options)[0]


@pytest.fixture
def decided(reviews):
    """A thread with two decisions, a row that LangGraph revised, and a log line."""
    review = reviews.pause("form", note="<script>alert(1)</script>")
    seal()
    reviews.carry_out(review, answer="Ada", reason="as on the passport")
    reviews.carry_out(reviews.waiting()[0], answer=36)
    line = {"time": "2026-01-01T00:00:00Z", "message": "rate cache is old", "thread_id": "t-1"}
    store_lines(actor=SHELL, entries=[read_entry(line, Clock(), 1)])
    return reviews.thread()


@archives.on_both_archives
@pytest.mark.slow
def test_a_bundle_verifies_and_imports_whole_into_another_installation(
    decided, sqlite_template, tmp_path
):
    data, key = made(decided, unmasked=True), public_key()
    said = verified(data, keys={key})
    assert "1 log line, 2 receipts" in said and "match their seals in the trail." in said
    assert len(recorded(Event.EXPORTED)) == len(recorded(Event.UNMASKED)) == 1
    history, leaves = histories(decided.source), leaves_of([decided])[decided.pk]
    assert decided.revision_set.exists()

    with archives.sqlite_archive(sqlite_template, tmp_path):
        thread = imported(data, keys={key})
        assert (histories(thread.source), leaves_of([thread])[thread.pk]) == (history, leaves)
        assert [line.message for line in lines_of(thread)] == ["rate cache is old"]
        assert findings() == [] and recorded(Event.BUNDLE_IMPORTED)[0]["signed_by"] == key
        page = signed_in("auditor").get(f"/threads/{thread.pk}/evidence/").content.decode()
        assert "as on the passport" in page and "Receipt 2" in page and SECRET not in page
        with pytest.raises(Conflict, match="belongs to another source"):
            imported(data)


@pytest.mark.slow
def test_the_report_tells_who_did_what_and_keeps_text_as_text(decided):
    report = unzipped(made(decided, AUDITOR))["report.html"].decode()
    for text in ("reviewer-1", "as on the passport", "Age?", "rate cache is old", "seals hold"):
        assert text in report
    assert "&lt;script&gt;" in report and "<script" not in report and "href=" not in report


def test_the_report_keeps_a_decision_whose_edit_and_time_are_masked(reviews, configure):
    reviews.carry_out(reviews.pause("transfer", note="old-text"), edits={"note": "new-text"})
    configure(masking=MaskingConfig(fields=["note"], patterns=[r"\d{4}-\d\d-\d\d"]))
    data = made(reviews.thread(), AUDITOR)
    members = repr(unzipped(data))
    assert "Edited note" in members and "old-text" not in members and "new-text" not in members
    assert "1 receipt" in verified(data)


def test_an_imported_pause_never_runs_live(reviews):
    reviews.pause("transfer")
    client, data = signed_in("admin"), made(reviews.thread(), unmasked=True)
    reply = client.post("/audit/import/", {"file": io.BytesIO(data), "name": "copy"}, follow=True)
    assert b"was imported" in reply.content and b"No key was given" in reply.content
    with pytest.raises((Invalid, Conflict), match="never run live"):
        reviews.decide(Review.objects.get(thread__source__name="copy"))
    assert not Run.objects.exists()


class Chat(MessagesState):
    vault: SecretStr
    card: dict


@on_both_stores
@pytest.mark.slow
def test_a_masked_bundle_holds_no_secret_takes_no_permission_and_imports(db, app, configure):
    configure(masking=MaskingConfig(fields=["card.number"], patterns=[r"DE\d{8}"]))
    reply = {"messages": [AIMessage("Paid to DE12345678.")], "vault": SecretStr("hunter2-x")}
    builder = StateGraph(Chat).add_node("check_password", lambda state: reply)
    graph = builder.add_edge(START, "check_password").compile()
    app.start(graph, messages=[HumanMessage("Pay DE12345678")], card={"number": "4111-0000"})
    attached(app)
    thread, secrets = Thread.objects.get(), (SECRET, "hunter2-x", "4111-0000", "DE12345678")
    with pytest.raises(Forbidden):
        made(thread, AUDITOR, unmasked=True)

    def everything_in(data):
        with open_bundle(io.BytesIO(data), "b.zip") as bundle:
            return repr([*bundle.rows(), unzipped(data)])

    assert all(secret in everything_in(made(thread, unmasked=True)) for secret in secrets)
    data = body(signed_in("auditor").post(f"/threads/{thread.pk}/evidence/bundle/"))
    assert not any(secret in everything_in(data) for secret in secrets)
    assert "It is masked" in verified(data) and unzipped(data)["seals.jsonl"] == b""
    assert histories(imported(data).source) == histories(thread.source)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["0.1.19/store", "0.2.76/store.sql", "js/store", "1.3.6/store"],
)
def test_masked_bundles_of_other_versions_read_like_their_threads(archive, request, name):
    with store_for(f"{name}.expected.json", request) as address:
        source = attach(actor=SHELL, address=str(address), name="store")
        sync_source(source)
        expected = histories(source)
        for thread in source.threads.filter(checkpoint_count__gt=0).order_by("thread_id")[::8]:
            found = histories(imported(made(thread)).source)
            assert found == {thread.thread_id: expected[thread.thread_id]}


@pytest.mark.slow
def test_each_change_to_a_bundle_is_named_and_imports_nothing(decided, monkeypatch):
    good = unzipped(data := made(decided, unmasked=True))
    rows = zstandard.decompress(good[ROWS], 2**20).splitlines(keepends=True)
    shorter = good | {ROWS: zstandard.compress(b"".join(rows[:-1]))}
    manifest = good["manifest.json"].replace(b"command line", b"somebody")
    broken = [(zipped(good | {name: b"{}"}), name) for name in good.keys() - {"manifest.json"}]
    broken += [
        (zipped(good | {"manifest.json": manifest}), "signature does not match"),
        (zipped(good | {"manifest.json": b"[]"}), "not an evidence bundle"),
        (zipped(good | {"../report2.html": b""}), "was added"),
        (zipped({n: c for n, c in good.items() if n != "logs.jsonl"}), "logs.jsonl was removed"),
        (zipped(signed_again(shorter)), "sealed is missing or was altered"),
        (zipped(signed_again(good | {"seals.jsonl": b""})), "seal of entry"),
        (zipped(signed_again(good | {"trail.jsonl": b""})), "cut short"),
        (zipped(signed_again(good | {"logs.jsonl": b"7"})), "Line 1 of logs.jsonl has no valid"),
        (zipped(signed_again(good | {"receipts.json": b"[" * 400 + b"]" * 400})), "nested"),
        (zipped(signed_again(good | {ROWS: b"not zstd"})), "damaged"),
        (data[: len(data) // 2], "damaged"),
        (b"", "not a ZIP file"),
    ]
    for changed, message in broken:
        with pytest.raises(Invalid, match=message):
            imported(changed)
    with pytest.raises(Invalid, match="signed with another key"):
        imported(data, keys={"0" * 64})
    assert Source.objects.count() == 1
    assert verified(zipped({f"unpacked/{name}": content for name, content in good.items()}))
    monkeypatch.setattr(reader, "MAX_BYTES", 2**20)
    large = b" " * 2**21
    for members in (good | {"logs.jsonl": large}, good | {ROWS: zstandard.compress(large)}):
        with pytest.raises(Invalid, match="more than the limit"):
            verified(zipped(signed_again(members)))


@pytest.mark.parametrize("unmasked", [True, False])
def test_a_bundle_of_an_altered_archive_says_so(db, app, unmasked):
    app.start("plain")
    attached(app)
    seal()
    Checkpoint.objects.filter(step=1).update(stored=b"\x01garbage")
    data = made(Thread.objects.get(), unmasked=unmasked)
    assert b"The seals show 1 change" in unzipped(data)["report.html"]
    with pytest.raises(Invalid, match="already altered"):
        verified(data)


@pytest.mark.slow
def test_the_commands_work_together_and_verifying_a_file_makes_no_data_folder(
    archive, app, tmp_path, capsys
):
    def audit(*arguments):
        call_command("audit", *map(str, arguments))
        return capsys.readouterr().out.strip()

    app.start("plain")
    attached(app)
    assert audit("seal").startswith("Sealed 5 checkpoints")
    key, head = audit("key"), audit("head", tmp_path / "heads")
    audit("export", tmp_path / "trail.jsonl")
    audit("bundle", "t-1", tmp_path / "bundle.zip")
    assert "matches 1 saved head" in audit("verify", "--head", head)
    assert "'bank evidence 1'" in audit("import", tmp_path / "bundle.zip", "--key", key)
    with pytest.raises(CommandError, match="Choose with --source"):
        audit("bundle", "t-1", tmp_path / "bundle.zip")
    app.execute("DELETE FROM writes")
    with pytest.raises(CommandError, match=r"Entry 2, thread 't-1': .* deleted at the source"):
        audit("verify")

    (laptop := tmp_path / "laptop").mkdir()
    for name in ("trail.jsonl", "bundle.zip"):
        done = Dashboard(None, laptop).run(
            "audit", "verify", tmp_path / name, "--key", key, "--head", tmp_path / "heads"
        )
        assert (done.returncode, done.stderr) == (0, "") and "is intact" in done.stdout
    assert list(laptop.iterdir()) == []
