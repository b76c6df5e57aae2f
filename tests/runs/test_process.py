"""A runner process, as the server sees it."""

from contextlib import closing

import pytest

from timetravel.models import Run
from timetravel.runner.protocol import messages
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs.kinds import kind_of
from timetravel.runs.process import GraphFailed, RunnerProcess

pytestmark = pytest.mark.usefixtures("spawned_runners")

NOISY = """
import os, sys
from langgraph.graph import START, MessagesState, StateGraph

assert sys.argv[1:] == []
print('{"$":"JobDone","value":null}')
os.write(1, bytes(range(256)))
os.write(2, b"no line end")
builder = StateGraph(MessagesState).add_node("pay", lambda state: {})
graph = builder.add_edge(START, "pay").compile()
"""


@pytest.mark.slow
def test_what_an_application_prints_is_no_message(tmp_path, capfdbinary):
    (tmp_path / "noisy.py").write_text(NOISY)
    with closing(RunnerProcess()) as host:
        info = host.describe(spec_from_target("noisy.py:graph", tmp_path))
    assert info.levels[""].nodes == ["pay"]
    printed = capfdbinary.readouterr()
    assert (printed.out, b"JobDone" in printed.err) == (b"", True)


@pytest.mark.slow
def test_a_runner_of_another_version_is_ended(monkeypatch, tmp_path):
    monkeypatch.setattr(messages, "VERSION", messages.VERSION + 1)
    with closing(RunnerProcess()) as host:
        child = host.child()
        with pytest.raises(GraphFailed, match="another version of timetravel: restart"):
            host.describe(spec_from_target("app.py:graph", tmp_path))
        assert not child.alive


def test_a_process_for_experiments_is_given_no_store(tmp_path):
    job = messages.JobRequest("open_store", store=messages.StoreAccess(str(tmp_path / "a.sqlite")))
    with closing(RunnerProcess(storeless=True)) as host, pytest.raises(RuntimeError, match="store"):
        host.child().send(job)


@pytest.mark.parametrize("kind", Run.Kind.values)
def test_every_kind_of_run_has_a_complete_class(kind):
    assert not kind_of(Run(kind=kind)).__abstractmethods__
