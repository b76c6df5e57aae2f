"""Which interpreter runs a graph, what it is given, and what is said when it will not do."""

import re
import sys
import sysconfig
import venv
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from tests.runs.graphs.conftest import api
from tests.support.apps import REPOSITORY
from tests.support.reviews import SPECS, signed_in
from tests.versions.environments import VERSIONS, application_python
from timetravel.conf import GraphConfig
from timetravel.errors import Invalid
from timetravel.models import Graph, Source
from timetravel.reviews.context import ReviewContext
from timetravel.runner import abilities
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runs.graphs import registry
from timetravel.runs.graphs.registry import gather_specs
from timetravel.runs.graphs.reloads import CodeStatus, LoadedCode
from timetravel.runs.jobs import build_job
from timetravel.runs.process import GraphFailed, RunnerProcess

# Its one node is named after what the application finds.
PROBE = """
import importlib.util, os, shutil, sys
from langgraph.graph import START, MessagesState, StateGraph
from part import NAME

packages = ["django", "celery", "msgpack", "jsonschema", "dotenv", "guards"]
assert not [name for name in packages if importlib.util.find_spec(name)]
assert shutil.which("python") == sys.executable and os.environ["VIRTUAL_ENV"] == sys.prefix
assert all(p.startswith((sys.prefix, sys.base_prefix, os.path.dirname(__file__))) for p in sys.path)
name = f"{NAME}_{sys.version_info[1]}"
graph = StateGraph(MessagesState).add_node(name, lambda state: {}).add_edge(START, name).compile()
"""
# What a future LangGraph might do, as a line that runs when its interpreter starts.
FAULTS = {
    "none": "",
    "tools": "from langchain_core.tools import BaseTool as T; run = T.run;"
    " T.invoke = lambda self, given, config=None: run(self, given)",
    "hook": "from langgraph.pregel import _runner; del _runner.arun_with_retry",
    "resume": "import langgraph.types as t; ask = t.interrupt;"
    " t.interrupt = lambda value: ask(value) and 'no'",
}


def environment(folder, langgraph=None, startup=""):
    """An empty one, or one with the tests' packages that claims this version of LangGraph."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    if langgraph:
        (packages / "tests.pth").write_text(sysconfig.get_path("purelib"))
        (about := packages / f"langgraph-{langgraph}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: langgraph\nVersion: {langgraph}\n")
        (packages / "sitecustomize.py").write_text(startup)
    return str(folder / "bin/python")


def program(path, text="#!/bin/sh\nexit 3\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def doctor(*arguments):
    out = StringIO()
    try:
        call_command("doctor", *arguments, stdout=out)
    except CommandError as error:
        out.write(str(error))
    return out.getvalue().splitlines()


def test_a_graphs_own_setting_wins_then_the_option_the_file_and_the_active_environment(
    tmp_path, configure, monkeypatch
):
    own, option, top, active = (program(tmp_path / name / "bin/python") for name in "abcd")

    def chosen(python=""):
        return [spec.python for spec in gather_specs("", ["app:one", "app:two"], python)]

    assert chosen() == ["", ""]
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    assert chosen() == ["", ""]
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "d"))
    assert chosen() == [active, active]
    configure(python=top, graphs={"two": GraphConfig(python=own)})
    assert (chosen(), chosen(option)) == ([top, own], [option, own])


def test_it_may_be_a_link_a_folder_or_a_command_and_a_link_is_not_followed(tmp_path, monkeypatch):
    link = tmp_path / ".venv/bin/python"
    link.parent.mkdir(parents=True)
    link.symlink_to(sys.executable)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(link.parent))
    for given in (".venv/bin/python", ".venv", "~/.venv/", "python"):
        assert gather_specs("", ["app:graph"], given)[0].python == str(link)


@pytest.mark.parametrize(
    ("given", "said"),
    [("gone", "no Python at .*/gone"), (".", "no Python at .*/bin/python"), ("text", "may run")],
)
def test_a_wrong_path_is_refused_in_one_line(tmp_path, monkeypatch, given, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").touch()
    with pytest.raises(Invalid, match=rf"{said}\. Give the interpreter .*\Z"):
        gather_specs("", ["app:graph"], given)


def test_a_command_without_graphs_does_not_take_the_option_for_djangos_own():
    with pytest.raises(CommandError, match="unrecognized arguments: --python"):
        call_command("history", "--python=x")


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (environment, "has no LangGraph: give the interpreter"),
        (lambda at: environment(at, "0.5.4"), "has LangGraph 0.5.4, and 0.6 or later is needed"),
        (
            lambda at: environment(at, "1.3.6", "import sys; sys.version_info = (3, 9, 1)"),
            "and 3.10 or later is needed",
        ),
        (
            lambda at: environment(at, "9.0", "import sys; sys.modules['langgraph.func'] = None"),
            "has LangGraph 9.0, which timetravel cannot use .*upgrade timetravel",
        ),
        (program, "exited with code 3 before it could run a graph"),
        (lambda at: program(at, "#!/gone\n"), "cannot be started: No such file"),
    ],
    ids=["empty", "old-langgraph", "old-python", "moved-name", "no-python", "broken"],
)
def test_an_interpreter_that_will_not_do_says_why_in_one_line(tmp_path, capfd, make, said):
    python = make(tmp_path / "app")
    with closing(RunnerProcess()) as host, pytest.raises(GraphFailed) as failed:
        host.describe(replace(SPECS["approval"], python=python))
    assert re.fullmatch(f"{re.escape(python)} .*{said}.*", str(failed.value))
    assert "Traceback" not in capfd.readouterr().err


def test_a_missing_package_names_the_interpreter(tmp_path, host):
    (tmp_path / "lacking.py").write_text("import langchain_nowhere")
    spec, lacks = GraphSpec("lacking", "lacking.py:graph", str(tmp_path)), "'langchain_nowhere' in"
    with pytest.raises(GraphFailed, match=f"{lacks} {sys.executable}, .*'s own.* --python"):
        host.describe(spec)
    given = replace(spec, python=sys.executable)
    with closing(RunnerProcess()) as other, pytest.raises(GraphFailed) as failed:
        other.describe(given)
    assert f"{lacks} {sys.executable}. Install it there" in str(failed.value)


@pytest.mark.slow
def test_graphs_with_the_same_module_names_run_each_in_its_own_bare_interpreter(
    archive, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    specs = []
    for name, release in (("old", "0.6"), ("new", "newest")):
        (folder := tmp_path / name).mkdir()
        (folder / "agent.py").write_text(PROBE)
        (folder / "part.py").write_text(f"NAME = {name!r}")
        specs.append(
            GraphSpec(name, "agent:graph", str(folder), python=application_python(release))
        )
    registry.announce(specs)
    code = LoadedCode(specs, lambda: False, shared=False)
    with closing(RunnerProcess()) as host:
        code.load(host)
        assert [graph.error for graph in Graph.objects.all()] == ["", ""]
        (tmp_path / "old/part.py").write_text("NAME = 'edited'")
        host.close()  # its next children import what was loaded
        assert [host.describe(s).levels[""].nodes for s in specs] == [["old_10"], ["new_13"]]
    code.watch()
    assert {g.name: CodeStatus([g]).changed for g in Graph.objects.all()} == {
        "new": [],
        "old": ["part.py"],
    }
    page = signed_in("engineer").get("/graphs/old/setup/").text
    assert specs[0].python in page and re.search(r"Python 3\.10\.\d+, langgraph 0\.6\.11,", page)
    assert all(spec.python in signed_in("admin").get("/sources/").text for spec in specs)
    listed = {graph["name"]: graph for graph in api().get("/api/v1/graphs/").json()["results"]}
    (old,) = listed["old"]["interpreters"]
    assert (old["packages"]["langgraph-checkpoint"], old["refusals"]) == ("2.1.2", {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "refused"),
    [
        ("none", {}),
        ("tools", {"experiments": "the real effects of a tool"}),
        ("hook", {"experiments": "lacks arun_with_retry", "live": "self-check"}),
        ("resume", {"live": "the nodes before the stop"}),
    ],
)
def test_an_untested_version_may_do_what_passes_the_self_check(reviews, tmp_path, fault, refused):
    review, python = reviews.pause("approval"), environment(tmp_path / "app", "9.0", FAULTS[fault])
    spec, context = replace(SPECS["approval"], python=python), ReviewContext(review)
    with closing(RunnerProcess()) as host:
        LoadedCode([spec], lambda: False, shared=False).load(host)
        refusals = host.interpreter(spec).refusals
        assert refusals.keys() == refused.keys()
        assert all(
            refused[kind] in why and "LangGraph 9.0" in why for kind, why in refusals.items()
        )
        assert ReviewContext(review).cannot_run == refusals.get("live", "")
        job = build_job(0, review, context.history, answer=True)
        for verb, kind in (("live", "live"), ("fork", "experiments"), ("case", "experiments")):
            if kind in refusals:
                with pytest.raises(GraphFailed, match="are refused on LangGraph 9"):
                    host.ask(verb, spec, job)
    page = signed_in("engineer").get("/graphs/approval/setup/").text
    assert ("self-check passed" in page, "are refused" in page) == (not refused, bool(refused))


@pytest.mark.slow
@pytest.mark.parametrize("release", VERSIONS)
def test_each_tested_version_passes_the_self_check(release, tmp_path):
    """So the check is fair to their neighbours, which do get it."""
    (tmp_path / "checked.py").write_text(
        "from timetravel.runner import self_check\n"
        "self_check.check_live_runs()\n"
        "self_check.check_experiments()\n"
        "graph = self_check._one_node(print)\n"
    )
    spec = GraphSpec(
        "checked", "checked.py:graph", str(tmp_path), python=application_python(release)
    )
    with closing(RunnerProcess()) as host:
        assert host.describe(spec).levels[""].nodes == ["work"]
        assert host.interpreter(spec).refusals == {}


def test_the_versions_that_skip_the_self_check_are_the_pinned_ones():
    files = [*(REPOSITORY / "tests/versions/requirements").glob("[0-9]*.txt")]
    pins = [
        dict(line.split("==") for line in file.read_text().splitlines() if "==" in line)
        for file in (*files, REPOSITORY / "constraints.txt")
    ]
    assert {tuple(pinned[name] for name in abilities._CORE) for pinned in pins} == abilities.TESTED


@pytest.mark.slow
def test_doctor_shows_the_interpreter_and_the_saver_that_it_lacks(reviews, tmp_path, monkeypatch):
    reviews.pause("approval")
    monkeypatch.chdir(REPOSITORY)
    hidden = "import sys; sys.modules['langgraph.checkpoint.sqlite.aio'] = None"
    python = environment(tmp_path / "app", version("langgraph"), hidden)
    lines = doctor("--graph", SPECS["approval"].target, "--python", python)
    assert any(line.startswith(f"ok    {python} runs approval: Python 3.") for line in lines)
    (problem,) = (line for line in lines if line.startswith("FIX"))
    assert f"{python} cannot import the saver of langgraph-checkpoint-sqlite" in problem
    assert not any("can be carried out" in line for line in lines)


@pytest.mark.slow
def test_a_lacking_saver_is_named_before_any_review_waits(reviews):
    Source.objects.update(kind="postgres")
    python = application_python("1.1")  # which has only the SQLite saver
    lines = doctor("--graph", f"{REPOSITORY}/tests/support/bank.py:plain", "--python", python)
    assert any("no graph's interpreter has langgraph-checkpoint-postgres" in line for line in lines)
