"""timetravel-client, from its wheel, beside each LangGraph version and a served dashboard."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

import timetravel
from tests.support.apps import REPOSITORY
from tests.versions import installs
from tests.versions.environments import application_python
from tests.versions.harness import on

HERE = Path(__file__).parent
SETTINGS = """
workers = 1

[experiments]
safe_nodes = ["describe"]

[sources.bank]
hand_over = true
interrupt_before = ["transfer", "tools"]

[sources.installed]
path = "installed.sqlite"
graph = "installed"

[sources.bare]
path = "bare.sqlite"
graph = "bare"

[graphs.installed]
path = "shop.py:approval"
python = "{installed}"

[graphs.bare]
path = "shop.py:approval"
python = "{bare}"
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return installs.build(REPOSITORY / "client", tmp_path_factory.mktemp("dist"))


@on("0.6", "1.0-postgres", "1.1", "1.2", "newest")
def test_the_client_changes_no_package_and_all_of_it_works(request, setup, wheel, dashboard):
    version, _, store = setup.partition("-")
    folder = dashboard.folder
    python = installs.copy_of_application(version, folder / ".venv")
    before = installs.packages(python)
    installs.install(python, wheel)
    after = installs.packages(python)
    assert before < after
    added = {line.replace("==", " ").split()[0] for line in after - before}
    assert added == {"timetravel-client", "msgpack"}

    for file in (HERE / "application.py", HERE / "graphs.py", *HERE.glob("with_client/*.py")):
        shutil.copy(file, folder)
    settings = SETTINGS.format(installed=python, bare=application_python(version))
    (folder / "timetravel.toml").write_text(settings)
    attached = [folder / "installed.sqlite", folder / "bare.sqlite"]
    installs.run(python, "-c", MAKE_STORES, *attached)
    dashboard.serve()

    with ExitStack() as stack:
        own = stack.enter_context(request.getfixturevalue(store).database()) if store else "own.db"
        env = dashboard.env | {"TIMETRAVEL_URL": dashboard.url, "TIMETRAVEL_TOKEN": dashboard.token}
        copy = Path(timetravel.__file__).resolve().parents[1]
        passed = installs.run(python, "-E", "checks.py", copy, own, *attached, cwd=folder, env=env)
    assert len(passed.split()) == (folder / "checks.py").read_text().count("def check_")


MAKE_STORES = """
import sys
from langgraph.checkpoint.sqlite import SqliteSaver

for path in sys.argv[1:]:
    with SqliteSaver.from_conn_string(path) as saver:
        saver.setup()
"""
