"""What people give to an encrypted thread is encrypted too, and its trail still verifies."""

import json
from contextlib import contextmanager

import pytest
from django.apps import apps
from django.core.management import CommandError
from django.db import connection
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from tests.audit.retention.support import command, erase_thread, files, tables_with
from tests.support.api import Api
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from timetravel.audit.events import SHELL
from timetravel.audit.log import mark_of
from timetravel.audit.retention.encryption import encrypt_clear_rows
from timetravel.experiments.actions import start_experiment
from timetravel.experiments.suites.actions import save_case
from timetravel.formats.cipher import KEY_VARIABLE
from timetravel.models import Approval, AuditPayload, Comment, Decision, Note, Run
from timetravel.models.encryption import BY_STORE_KEY, decrypt
from timetravel.models.fields import EncryptingQuerySet, OfThread
from timetravel.reviews.claims import comment
from timetravel.runner.protocol.forks import Fork
from timetravel.runs.live_actions.actions import operate
from timetravel.runs.live_actions.definitions import ActionRequest
from timetravel.runs.live_actions.recovery import recover
from timetravel.threads.actions import add_note

pytestmark = pytest.mark.slow

KEY = "k" * 32
WORDS = ("zqold", "zqnew", "zqanswer", "zqreason", "zqlive", "zqfork", "zqcase", "zqbyhand")
WORDS += ("zqnote", "zqcomment")


@pytest.fixture
def reviews(reviews, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    reviews.app.saver.serde = EncryptedSerializer.from_pycryptodome_aes()
    reviews.host.close()  # so that the next child has the key
    yield reviews
    reviews.host.close()


@contextmanager
def as_an_earlier_release():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("timetravel.models.fields._Encrypting.encrypted", lambda field, value: value)
        patch.setattr("timetravel.audit.log.encrypt_payload", lambda text, digest: text)
        patch.setattr("timetravel.monitoring.notifications.feed.encrypt", lambda text: text)
        yield


def pause(reviews):
    return [reviews.pause("approval", name, note="zqold") for name in ("t-1", "t-2")]


def work_on(reviews):
    """Every way of giving a thread a value."""
    review = reviews.waiting()[0]
    add_note(actor=SHELL, thread=reviews.thread(), text="zqnote")
    comment(actor=SHELL, review=review, text="zqcomment")
    form = {"action": "resume", "answer": "json", "answer_json": '"crash"', "reason": "zqreason"}
    form["checkpoint_id"] = (other := reviews.waiting("t-2")[0]).checkpoint_id
    assert signed_in("admin").post(other.get_absolute_url(), form).status_code == 302
    reviews.drain()
    (task,) = Run.objects.get().request["unfinished"]
    given = {task["id"]: {"result": {"outcome": "zqbyhand"}}}
    recover(actor=SHELL, thread=reviews.thread("t-2"), action="result", reason="r", results=given)
    Approval.objects.create(review=other, checkpoint_id="", answer="zqanswer", actor="user:9")
    reviews.carry_out(review, answer="zqanswer", edits={"note": "zqnew"})
    edit = ActionRequest("edit", edits={"note": "zqlive"})
    operate(actor=SHELL, thread=reviews.thread(), intent=edit, reason="zqreason")
    reviews.drain()
    place = {"thread": reviews.thread(), "name": "try"}
    place["checkpoint_id"] = reviews.thread().checkpoint_set.get(step=0).checkpoint_id
    start_experiment(actor=SHELL, fork=Fork(edits={"note": "zqfork"}), **place)
    expects = {"expectations": [{"kind": "equals", "field": "note", "value": "zqcase"}]}
    save_case(actor=SHELL, suite="s", definition=expects, **place)
    reviews.drain()
    ended = Run.objects.order_by("pk").values_list("status", "error")
    assert list(ended[1:]) == [("succeeded", "")] * 4


def in_clear():
    return {word: tables for word in WORDS if (tables := tables_with(word))}


def assert_readable_and_verifiable(folder):
    (decided,) = Api().get("audit/", event="review.decided", thread_id="t-1")[1]["results"]
    assert decided["details"]["changes"] == {"note": {"before": "zqold", "after": "zqnew"}}
    assert Decision.objects.get(review__thread__thread_id="t-1").answer == "zqanswer"
    assert (Note.objects.get().text, Comment.objects.get().text) == ("zqnote", "zqcomment")
    assert Api().get("audit/", event="review.decided", person="reviewer-1")[1]["results"]
    assert "intact" in command("audit", "verify")
    command("audit", "export", folder / "trail.jsonl")
    assert "zqold" in (folder / "trail.jsonl").read_text()
    assert "intact" in command("audit", "verify", folder / "trail.jsonl")


@on_both_archives
def test_nothing_that_is_given_or_replaced_is_stored_in_clear(reviews, tmp_path):
    pause(reviews)
    work_on(reviews)
    assert (in_clear(), encrypt_clear_rows()) == ({}, 0)
    assert_readable_and_verifiable(tmp_path)
    command("audit", "bundle", "t-1", tmp_path / "case.zip", "--reveal", "for the court")
    assert "intact" in command("audit", "verify", tmp_path / "case.zip")
    command("audit", "import", tmp_path / "case.zip")
    assert in_clear() == {}
    erase_thread()
    assert "intact" in command("audit", "verify")


@on_both_archives
def test_rows_of_an_earlier_release_are_encrypted_and_keep_their_hashes(reviews, tmp_path):
    pause(reviews)
    with as_an_earlier_release():
        work_on(reviews)
    assert tuple(in_clear()) == WORDS
    command("audit", "head", tmp_path)
    assert encrypt_clear_rows() > 0
    assert (in_clear(), encrypt_clear_rows()) == ({}, 0)
    assert connection.vendor != "sqlite" or b"zqreason" not in files()
    assert_readable_and_verifiable(tmp_path)
    (head,) = tmp_path.glob("*head*")
    assert "1 saved head" in command("audit", "verify", "--head", head)


@pytest.mark.parametrize("key", ["", "x" * 32])
def test_without_the_key_nothing_is_shown_lost_or_run(reviews, monkeypatch, tmp_path, key):
    pause(reviews)
    work_on(reviews)
    queued = reviews.decide(reviews.pause("approval", "t-3"), answer=True)
    monkeypatch.setenv(KEY_VARIABLE, key)
    client, api, thread = signed_in("admin"), Api(), reviews.thread()
    pages = ["/audit/", "/reviews/", "/experiments/", "/experiments/1/", "/cases/1/"]
    pages += [thread.get_absolute_url(), f"{thread.get_absolute_url()}evidence/"]
    pages += [each.review.get_absolute_url() for each in Decision.objects.all()]
    pages += [run.get_absolute_url() for run in Run.objects.filter(live=True)]
    shown = "".join(client.get(page, follow=True).text for page in pages)
    shown += repr([api.get(path) for path in ("runs/", "audit/", "experiments/1/")])
    assert [word for word in WORDS if word in shown] == []
    assert KEY_VARIABLE in shown
    assert "their ciphertext is unchanged" in command("audit", "verify")
    command("audit", "export", tmp_path / "trail.jsonl")
    command("audit", "bundle", "t-1", tmp_path / "case.zip")
    for name in ("trail.jsonl", "case.zip"):
        assert "intact" in command("audit", "verify", tmp_path / name)
    for decision in Decision.objects.all():
        decision.save()
    encrypt_clear_rows()
    reviews.drain()
    queued.refresh_from_db()
    assert (queued.status, reviews.app.payments()) == ("refused", [])

    monkeypatch.setenv(KEY_VARIABLE, KEY)
    assert encrypt_clear_rows() > 0  # the refusal, which is under the secret key until now
    assert not AuditPayload.objects.filter(text__contains=":secret:").exists()
    assert_readable_and_verifiable(tmp_path)


@pytest.mark.parametrize("key", [KEY, ""])
@pytest.mark.parametrize("part", ["actor", "$encrypted"])
def test_an_altered_payload_is_caught_with_or_without_the_key(reviews, monkeypatch, key, part):
    reviews.decide(pause(reviews)[0], answer="zqanswer")
    reviews.decide(reviews.waiting("t-2")[0], answer="another")
    first, second = AuditPayload.objects.filter(text__contains=mark_of(BY_STORE_KEY)).order_by("pk")
    stored = json.loads(first.text)
    assert "zqanswer" in decrypt(stored["$encrypted"])
    stored[part] = "somebody else" if part == "actor" else json.loads(second.text)[part]
    AuditPayload.objects.filter(pk=first.pk).delete()
    first.text = json.dumps(stored, separators=(",", ":"))
    first.save(force_insert=True)
    monkeypatch.setenv(KEY_VARIABLE, key)
    with pytest.raises(CommandError, match=f"details of entry {first.pk} were altered"):
        command("audit", "verify")


def test_a_models_own_query_set_still_encrypts_updates():
    models = [model for model in apps.get_models() if issubclass(model, OfThread)]
    assert Approval in models
    assert [m for m in models if not isinstance(m.objects.all(), EncryptingQuerySet)] == []
