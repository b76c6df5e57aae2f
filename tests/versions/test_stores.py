"""A store stays as its application's version made it, whichever interpreter writes to it."""

from pathlib import Path

import Crypto
import pytest

from tests.audit.retention.support import apply, erase_thread, in_store
from tests.versions.agents import asking_for
from tests.versions.graphs import KEY
from tests.versions.harness import AGENTS, GRAPHS, ApplicationError, OldApplication, on
from timetravel.audit.events import SHELL
from timetravel.formats.cipher import KEY_VARIABLE
from timetravel.sources.actions import change_source

ORDER = {"amount": 250}
OLDER = ("0.6", "1.0", "1.1", "1.2", "0.6-postgres")
TWO_ROUNDS = asking_for(*[[["confirm_and_wire", {"to": to}]] for to in "AB"])


def formats(app):
    """The store's tables, the codecs of its values, and the formats of its checkpoints."""
    tables = (
        ["checkpoint_blobs", "checkpoint_writes"] if app.is_postgres else ["checkpoints", "writes"]
    )
    codecs = {codec for table in tables for (codec,) in app.execute(f"SELECT type FROM {table}")}
    return app.schema(), codecs, {tuple(form) for form in app.call("forms")}


def without_python(old, target):
    old.load(old.spec(target, python=""))


@pytest.mark.parametrize("python", ["given", "forgotten"])
def test_a_decision_changes_no_format_and_the_application_carries_on(old, python):
    if python == "forgotten":
        without_python(old, f"{GRAPHS}:nested_form")
    old.pause(f"{GRAPHS}:nested_form", ORDER)
    before = formats(old.app)
    old.succeed(answer="ACME", edits={"amount": 5})
    assert formats(old.app) == before
    (waiting,) = old.app.read()["ids"]
    old.app.answer({waiting: "today"})
    assert old.app.result() == ({"amount": 5, "log": ["pay ACME today 5"]}, ["pay ACME today 5"])


@on("1.2")
def test_a_delta_channel_that_timetravels_own_version_wrote_to_is_read_by_the_older(old):
    without_python(old, f"{GRAPHS}:journal")
    old.succeed(old.pause(f"{GRAPHS}:journal", ORDER), answer="yes", edits={"amount": 5})
    assert sorted(old.app.result()[0]["log"]) == ["open", "pay yes 5", "reserve 250"]


@on("0.6", "1.0")
def test_tool_calls_that_the_application_could_not_run_are_not_scheduled(
    old, application_processes
):
    target = f"{AGENTS}:react" if old.app.version.startswith("0.") else f"{AGENTS}:agent"
    without_python(old, target)
    review, rows = old.pause(target, TWO_ROUNDS), old.app.rows()
    run = old.carry_out(review, answer="yes")
    assert (run.status, "--python" in run.error, old.app.rows()) == ("refused", True, rows)

    newer = OldApplication(application_processes, "newest", old.app.address, old.app.folder)
    newer.target = target
    newer.answer("yes")  # which shows what the refusal has prevented
    with pytest.raises(ApplicationError, match=r"No message found|AttributeError|TypeError"):
        old.app.answer("theirs")


@on("0.6-postgres")
def test_values_that_an_older_postgres_saver_would_not_find_are_not_written(old):
    """Before 2.0.23, that saver keeps every value as a blob, and reads nothing else."""
    without_python(old, f"{GRAPHS}:approval")
    old.app.start(f"{GRAPHS}:approval", ORDER)
    old.app.execute("UPDATE checkpoints SET checkpoint = checkpoint - 'channel_values'")
    old.app.execute(
        """INSERT INTO checkpoint_blobs
        SELECT DISTINCT thread_id, '', key, value, 'null', ''::bytea
        FROM checkpoints, jsonb_each_text(checkpoint -> 'channel_versions')
        WHERE key = 'branch:to:pay' ON CONFLICT DO NOTHING"""
    )
    old.sync()
    rows, run = old.app.rows(), old.carry_out(old.waiting()[0], answer="yes")
    assert (run.status, "--python" in run.error, old.app.rows()) == ("refused", True, rows)


def test_the_applications_own_serializer_writes_each_checkpoint(old):
    old.pause(f"{GRAPHS}:signed", ORDER)
    old.succeed(answer="yes", edits={"amount": 5})
    assert old.app.result()[1] == ["pay yes 5", "receipt 5"]
    # Postgres keeps a checkpoint as JSON, with no serializer.
    assert {signed for _, signed in old.app.call("forms")} == {not old.app.is_postgres}


def test_an_encrypted_store_stays_encrypted(old, monkeypatch):
    lent = old.app.folder / "lent"
    lent.mkdir()
    (lent / "Crypto").symlink_to(Path(Crypto.__file__).parent)
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    old.app.serde = f"{GRAPHS}:encrypting"
    own = {"dependencies": (str(lent),), "env": {KEY_VARIABLE: KEY}, "name": "locked"}
    old.load(old.spec(f"{GRAPHS}:approval", **own))
    old.app.start(f"{GRAPHS}:approval", ORDER)
    old.sync()
    old.succeed(answer="a secret", edits={"log": ["another secret"]})
    assert old.app.result()[0]["log"] == ["another secret", "pay a secret 250", "receipt 250"]
    assert "secret" not in repr(old.app.rows())


@on(*OLDER)
def test_trimming_and_erasing_alter_no_table(old, configure):
    change_source(actor=SHELL, source=old.source, follow_deletions=True)
    schema, count = old.app.schema(), "SELECT count(*) FROM checkpoints"
    old.start(f"{GRAPHS}:plain", ORDER)
    configure(retention=in_store("trim" if old.app.is_postgres else "delete"))
    assert apply().threads == 1
    assert old.app.execute(count) == [(int(old.app.is_postgres),)]
    log = old.start(f"{GRAPHS}:plain", ORDER)["log"]
    assert log == ["check", "pay 250", "close"] * (1 + old.app.is_postgres)
    assert erase_thread(in_store=True).left_in_store == 0
    assert (old.app.rows(), old.app.schema()) == ([], schema)
