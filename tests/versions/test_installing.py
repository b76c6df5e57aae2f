"""Each way to install the dashboard and the client, with pip and with uv."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import timetravel
from tests.support.dashboards import Dashboard, wait_for
from tests.versions import installs
from tests.versions.environments import application_python
from tests.versions.harness import on
from tests.versions.installs import UV, run
from timetravel.models import LogLine

WITHOUT_LANGGRAPH = """
import logging, sys
import timetravel.client
from timetravel.client import LogHandler

handler = LogHandler(*sys.argv[1:])
logging.root.addHandler(handler)
with timetravel.client.bind("t-1"):
    logging.warning("no graph here")
handler.flush(60)
print(timetravel.client.Client(*sys.argv[1:]).reviews(), timetravel.client.in_experiment())
for name in timetravel.client.__all__:
    try:
        getattr(timetravel.client, name)
    except ImportError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return installs.repository_of_today(tmp_path_factory.mktemp("repository"))


def test_every_way_to_install_the_client_gives_the_same_modules(repository, tmp_path):
    project, from_git = repository / "client", f"git+{repository.as_uri()}#subdirectory=client"
    wheel = installs.build(project, tmp_path / "dist")
    assert wheel.name == f"timetravel_client-{timetravel.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    shipped = {name for name in names if name.startswith("timetravel/")}
    assert {"timetravel/py.typed", "timetravel/client/handover.py"} <= shipped
    assert not [name for name in names if name.endswith(("entry_points.txt", "settings.py"))]

    oldest = application_python("0.6")
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--no-build-isolation"]
    uv = [UV, "pip", "install", "--python", oldest]
    for number, way in enumerate(
        [[*pip, project], [*pip, from_git], [*uv, project], [*uv, from_git]]
    ):
        target = tmp_path / str(number)
        run(*way, "--no-deps", "--target", target)
        files = [path for path in target.glob("timetravel/**/*") if path.is_file()]
        assert {path.relative_to(target).as_posix() for path in files} == shipped

    python = installs.empty_environment(tmp_path / "editable", oldest)
    installs.install(python, "--editable", project)
    script = (
        "import timetravel.client.logs as m, timetravel as t; print(m.__file__); t.Checkpointer"
    )
    done = subprocess.run([python, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert Path(done.stdout.strip()) == repository / "timetravel/client/logs.py"
    assert "install timetravel-dashboard" in done.stderr.splitlines()[-1]


def test_without_langgraph_the_oldest_dependencies_log_and_call_the_api(
    repository, dashboard, tmp_path
):
    python = installs.empty_environment(tmp_path / ".venv", application_python("0.6"))
    project = repository / "client"
    installs.install(
        python, "--resolution=lowest-direct", "-r", project / "pyproject.toml", project
    )
    assert "httpx==0.25.2" in installs.packages(python)
    assert not python.with_name("timetravel").exists()
    dashboard.serve()
    printed = run(python, "-c", WITHOUT_LANGGRAPH, dashboard.url, dashboard.token, cwd=tmp_path)
    answers, *refusals = printed.splitlines()
    assert answers == "[] False"
    assert LogLine.objects.get().message == "no graph here"
    assert refusals == [
        f"timetravel.client.{name} needs LangGraph 0.6 or later, and this environment has none: "
        "pip install 'langgraph>=0.6'."
        for name in (
            *("AlreadyClaimed", "Application", "Mirror", "NotApplied", "Pushed"),
            *("apush", "claim", "mirror", "push"),
        )
    ]


def contents(folder):
    """Each file of an environment with its time of change, but for Python's own caches."""
    return {
        Path(parent, name): os.lstat(Path(parent, name)).st_mtime_ns
        for parent, _, names in os.walk(folder)
        for name in names
        if not parent.endswith("__pycache__")
    }


@on("0.6")
def test_as_a_tool_it_approves_in_an_application_that_it_leaves_unchanged(
    repository, old_app, archive, tmp_path
):
    def install_tool(name, source):
        places = {"UV_TOOL_DIR": tmp_path / name, "UV_TOOL_BIN_DIR": tmp_path / name / "bin"}
        run(UV, "tool", "install", "--python", sys.executable, source, env=os.environ | places)
        script = tmp_path / name / "bin/timetravel"
        assert run(script, "--version").strip() == timetravel.__version__
        return script

    wheel = installs.build(repository, tmp_path / "dist")
    scripts = [install_tool("wheel", wheel), install_tool("git", f"git+{repository.as_uri()}")]
    python = installs.copy_of_application("0.6", tmp_path / "app/.venv")
    before = contents(python.parents[1])
    shutil.copy(Path(__file__).with_name("graphs.py"), tmp_path)
    graphs = {"dependencies": ["."], "graphs": {"approval": "./graphs.py:approval"}}
    (tmp_path / "langgraph.json").write_text(json.dumps(graphs))
    for amount, script in enumerate(scripts):
        old_app.start("tests.versions.graphs:approval", {"amount": amount}, thread_id=str(amount))
        with Dashboard(archive, tmp_path, str(script)) as dashboard:
            dashboard.serve(old_app.address, "--graphs", "langgraph.json", "--python", python)
            (review,) = wait_for(dashboard.open_reviews)
            _, decided = dashboard.api(f"reviews/{review['id']}/decision/", {"answer": "yes"})
            assert dashboard.outcome(decided["run"]["id"])["status"] == "succeeded"
            dashboard.stop()
    assert old_app.payments() == ["pay yes 0", "receipt 0", "pay yes 1", "receipt 1"]
    assert contents(python.parents[1]) == before
