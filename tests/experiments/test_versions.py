import subprocess

from timetravel.runner.loader import load
from timetravel.runner.protocol.specs import spec_from_target

GRAPH = """
from langgraph.graph import START, StateGraph
from rates import RATE
graph = StateGraph(dict).add_node("a", lambda state: {"rate": RATE}).add_edge(START, "a")
"""


def test_the_version_follows_the_commit_and_the_files_that_the_graph_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "versioned.py").write_text(GRAPH)
    (tmp_path / "rates.py").write_text("RATE = 1\n")
    spec = spec_from_target("versioned.py:graph", tmp_path)

    def git(*arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        done = subprocess.run(
            ["git", *who, *arguments], cwd=tmp_path, capture_output=True, check=True
        )
        return done.stdout.decode().strip()

    untracked = load(spec).code
    assert (untracked["commit"], untracked["dirty"]) == (None, None)
    git("init"), git("add", "versioned.py", "rates.py"), git("commit", "-m", "Add the graph")
    (tmp_path / "unrelated.py").write_text("")
    clean = load(spec).code
    assert clean == untracked | {"commit": git("rev-parse", "HEAD"), "dirty": False}
    (tmp_path / "rates.py").write_text("RATE = 2\n")
    changed = load(spec).code
    assert (changed["commit"], changed["dirty"]) == (clean["commit"], True)
    assert changed["digest"] != clean["digest"]
