import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.corpus import graphs
from tests.runner.harness import Sqlite, Thread

STORES = Path(graphs.__file__).parent / "stores"


def copied(version, tmp_path):
    return Sqlite(shutil.copyfile(STORES / version / "store.sqlite", tmp_path / "store.sqlite"))


@pytest.mark.parametrize("version", ["0.6.11", "1.0.5"])
@pytest.mark.parametrize(
    ("graph", "thread_id", "answer", "log"),
    [
        ("static_pause", "breakpoint-paused", None, ["draft", "publish"]),
        ("approval", "interrupt-open", "yes", ["draft", "answer:yes", "publish"]),
        ("approval", "exit-open", "yes", ["draft", "answer:yes", "publish"]),
        ("sequential_interrupts", "sequential-first-answered", "36", ["Ada", "36"]),
        ("parallel_interrupts", "parallel-one-answered", "y", ["answer:y", "answer:ok", "sign"]),
        ("nested_subgraph", "nested-open", "coffee", ["prepare", "report"]),
    ],
)
def test_an_older_thread_is_edited_and_resumed(tmp_path, version, graph, thread_id, answer, log):
    thread = Thread(copied(version, tmp_path), getattr(graphs, graph), thread_id)
    thread.decide(answer=answer, edits={"topic": "coffee"})
    assert (thread.values, thread.state.next) == ({"topic": "coffee", "log": log}, ())


def test_a_thread_in_an_earlier_format_is_refused(tmp_path):
    thread = Thread(copied("0.3.34", tmp_path), graphs.approval, "interrupt-open")
    assert "checkpoint format" in thread.refusal(answer="yes").error


def test_a_refusal_leaves_an_older_files_tables_as_they_were(tmp_path):
    thread = Thread(copied("0.6.11", tmp_path), graphs.approval, "interrupt-open")
    job = thread.job(answer="yes")
    assert "not in the store" in thread.refusal(job, thread_id="another").error
    with closing(sqlite3.connect(thread.store.address)) as db:
        assert "task_path" not in str(db.execute("SELECT sql FROM sqlite_master").fetchall())
