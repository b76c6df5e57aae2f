"""Fixtures for every test: archives, an application, the served dashboard and settings."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from filelock import FileLock

from tests.settings import DB_FILE
from tests.support import archives, forking
from tests.support.apps import Application
from tests.support.dashboards import Dashboard
from tests.support.mongodb import MongoApplication
from tests.support.servers import run_postgres
from timetravel import conf
from timetravel.runs import process


@pytest.fixture(scope="session", autouse=True)
def allow_archives(django_db_blocker):
    archives.unblock = django_db_blocker.unblock


@pytest.fixture(scope="session", autouse=True)
def forked_runners():
    """Runners are forks of a warm process, which saves two seconds for each."""
    module = SimpleNamespace(**vars(subprocess) | {"Popen": forking.start})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "subprocess", module)
        yield


@pytest.fixture
def spawned_runners(monkeypatch):
    """Runners start in a new interpreter, for a test of how they start."""
    monkeypatch.setattr(process, "subprocess", subprocess)


@pytest.fixture(scope="session")
def django_db_setup(sqlite_template):
    """The database behind pytest-django's `db`: a copy of the template, which saves migrating."""
    shutil.copy(sqlite_template, DB_FILE)


@pytest.fixture(scope="session")
def postgres():
    with run_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def sqlite_template(request):
    """A migrated, empty archive. It stays in pytest's cache until a migration changes."""
    folder = request.config.rootpath / ".pytest_cache" / "archives"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{archives.schema_digest()}.sqlite3"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=folder) as draft:
                archives.migrate(f"sqlite:///{draft}/archive.sqlite3")
                os.rename(f"{draft}/archive.sqlite3", path)
    return path


@pytest.fixture(scope="session")
def postgres_template(postgres):
    with postgres.database() as url:
        archives.migrate(url)
        yield url


@pytest.fixture
def archive(request, tmp_path_factory):
    """The URL of an empty archive that Django now uses: SQLite, unless `on_both_archives`.

    Use `db` instead if the test needs no commit, thread or child process.
    """
    get = request.getfixturevalue
    if getattr(request, "param", "sqlite") == "sqlite":
        fresh = archives.sqlite_archive(get("sqlite_template"), tmp_path_factory.mktemp("archive"))
    else:
        fresh = archives.postgres_archive(get("postgres_template"), get("postgres"))
    with fresh as url:
        yield url


@contextmanager
def application(request, store):
    """A user's application with an empty store of the kind that is named."""
    folder = request.getfixturevalue("tmp_path")
    with ExitStack() as stack:
        if store == "sqlite":
            address = str(folder / "store.sqlite")
        else:
            address = stack.enter_context(request.getfixturevalue(store).database())
        kind = MongoApplication if address.startswith("mongodb:") else Application
        yield stack.enter_context(kind(address, folder))


@pytest.fixture
def app(request):
    """A user's application with an empty store: SQLite, unless `on_both_stores`."""
    with application(request, getattr(request, "param", "sqlite")) as found:
        yield found


@pytest.fixture
def dashboard(archive, tmp_path):
    """The real `timetravel` script, on the same archive as the test itself."""
    with Dashboard(archive, tmp_path) as running:
        yield running


@pytest.fixture(scope="module")
def module_dashboard(sqlite_template, tmp_path_factory):
    """Like `dashboard`, but one for a whole module, whose tests must then not use `archive`."""
    folder = tmp_path_factory.mktemp("dashboard")
    with archives.sqlite_archive(sqlite_template, folder) as url, Dashboard(url, folder) as shared:
        yield shared


@pytest.fixture(scope="module")
def served_demo(module_dashboard):
    """One `timetravel demo` for a module. Enter by `sign_in(page, served_demo.link_for(ROLE))`."""
    return module_dashboard.serve(command="demo")


@pytest.fixture(autouse=True)
def own_configuration():
    """A command that runs in this process takes up its archive's file, which must not stay."""
    current, before = conf.current, os.environ.get("TIMETRAVEL_CONFIG")
    yield
    if os.environ.get("TIMETRAVEL_CONFIG") != before:
        os.environ.pop("TIMETRAVEL_CONFIG", None)
        os.environ.update({"TIMETRAVEL_CONFIG": before} if before else {})
        current.cache_clear()


@pytest.fixture
def configure(monkeypatch):
    """Sets what `timetravel.toml` would, for this process."""

    def apply(**settings):
        config = conf.current().model_copy(update=settings)
        monkeypatch.setattr(conf, "current", lambda: config)

    return apply
