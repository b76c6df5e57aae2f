import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command

from tests.archive.reading import archive_bytes, head, ingest, open_reviews, report, thread
from tests.support import bank
from tests.support.apps import on_both_stores
from timetravel.archive.status import derive_outdated
from timetravel.models import Review

KEY = "0123456789abcdef"
QUESTION = "Pay the secret-payee?"


@pytest.fixture
def sealed(app):
    app.saver.serde = EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode())
    graph = bank.line(first=bank.ask("Who?"), second=bank.ask(QUESTION)).compile()
    app.invoke(graph, "t-1", {"tags": ["secret-tag"]})
    app.invoke(graph, "t-1", Command(resume="secret-answer"))
    return app


def assert_readable_and_sealed():
    assert head()["values"] == {"tags": ["secret-tag"], "log": ["Who? secret-answer"]}
    assert (head()["changed"], head()["next"]) == (["log"], ["second"])
    assert (thread().status, thread().unreadable_count) == ("interrupted", 0)
    assert Review.objects.get(status="open").interrupt.value == QUESTION
    assert open_reviews() == ["An encrypted question"]
    assert b"secret-" not in archive_bytes()
    assert KEY.encode() not in archive_bytes()


@on_both_stores
def test_the_key_opens_a_store_that_stays_encrypted_in_the_archive(archive, sealed, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    ingest(sealed.address)
    assert_readable_and_sealed()


def test_the_search_for_plain_text_finds_it_where_it_is(db, app):
    app.start("approval", tags=["secret-tag " * 50])
    ingest(app.address)
    assert b"secret-tag secret-tag" in archive_bytes()


@on_both_stores
@pytest.mark.parametrize(
    ("key", "message"),
    [("", "set LANGGRAPH_AES_KEY"), ("x" * 16, "is not its key"), ("short", "is not its key")],
)
def test_without_its_key_a_store_shows_its_structure_until_it_gets_it(
    archive, sealed, monkeypatch, key, message
):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", key)
    ingest(sealed.address)
    assert [found["step"] for found in report()["checkpoints"]] == [-1, 0, 1]
    assert (thread().status, thread().encrypted) == ("interrupted", True)
    assert message in head()["flaw"]
    assert "secret-" not in str(report())
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    assert derive_outdated() == 1
    assert_readable_and_sealed()
