"""An application on each LangGraph version, in a process of its own, beside the dashboard.

    def test_a_decision_pays_once(old):
        review = old.pause("tests.versions.graphs:approval", {"amount": 250})
        assert old.carry_out(review, answer=True).status == "succeeded"
        assert old.app.read()["next"] == []

A graph is named as "module:attr". Its module must run on LangGraph 0.6 and Python 3.10.
"""

import json
import sqlite3
import subprocess
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import psycopg
import pytest

from tests.support.apps import REPOSITORY
from tests.support.reviews import Reviews
from tests.versions.environments import VERSIONS, application_python
from timetravel.audit.events import Actor
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs.live_actions.actions import operate

GRAPHS, AGENTS = "tests.versions.graphs", "tests.versions.agents"
OPERATOR = Actor("user:2", "operator-1", frozenset({"operator"}))
SETUPS = [*VERSIONS, "0.6-postgres"]


def on(*setups):
    """Runs a test on only some of `SETUPS`."""
    return pytest.mark.parametrize("setup", setups, indirect=True)


class ApplicationError(Exception):
    """The application raised. The message is its traceback."""


class Processes(ExitStack):
    """A process of `application.py` for each interpreter, started when first needed."""

    def __init__(self):
        super().__init__()
        self._started = {}

    def ask(self, python, *command):
        if python not in self._started or self._started[python].poll() is not None:
            self._started[python] = self.enter_context(
                subprocess.Popen(
                    [python, "-E", "-m", "tests.versions.application"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    cwd=REPOSITORY,
                )
            )
        process = self._started[python]
        print(json.dumps(command), file=process.stdin, flush=True)
        reply = json.loads(process.stdout.readline())
        if "error" in reply:
            raise ApplicationError(reply["error"])
        return reply["result"]


class OldApplication:
    """An application and its store. Commands go to the graph that was last started or given."""

    def __init__(self, processes, version, address, folder):
        self.version, self.python = version, application_python(version)
        self.address, self.folder = address, folder
        self.is_postgres = address.startswith("postgresql")
        self.target, self._processes = "tests.versions.graphs:order", processes
        self.serde = ""  # "module:function", which is given the config and makes the serializer
        self.call("read")  # which makes that version's tables

    def call(self, verb, *arguments, thread_id="t-1", **options):
        """Calls a function of `application.py`, or "module:function", in the application."""
        config = {"configurable": {"thread_id": thread_id, "folder": str(self.folder)}}
        command = [verb, self.target, self.address, config, arguments, options, self.serde]
        return self._processes.ask(self.python, *command)

    def start(self, target, value, **options):
        """Options are `thread_id`, `mode="async"` and those of `invoke`."""
        self.target = target
        return self.call("run", value, **options)

    def answer(self, value, **options):
        return self.call("answer", value, **options)

    def read(self, thread_id="t-1"):
        """The thread's `values`, its `next` nodes, and its open `questions` with their `ids`."""
        return self.call("read", thread_id=thread_id)

    def payments(self):
        ledger = self.folder / "ledger"
        return ledger.read_text().splitlines() if ledger.exists() else []

    def plainly(self, target, value, *answers):
        """What plain LangGraph makes of these answers on another thread: its values and payments.

        Call it first, since it empties the ledger. An answer of None passes a breakpoint.
        """
        self.start(target, value, thread_id="plain")
        for given in answers:
            self.call("run" if given is None else "answer", given, thread_id="plain")
        result = self.read("plain")["values"], self.payments()
        (self.folder / "ledger").unlink(missing_ok=True)
        return result

    def result(self):
        """As `plainly`, of the thread under test, which must have ended."""
        state = self.read()
        assert state["next"] == []
        return state["values"], self.payments()

    def execute(self, statement):
        connect = psycopg.connect if self.is_postgres else sqlite3.connect
        with closing(connect(self.address)) as connection:
            cursor = connection.execute(statement)
            rows = cursor.fetchall() if cursor.description else None
            connection.commit()
            return rows

    def rows(self):
        """All that the store holds, to show that something did not write to it."""
        tables = ["checkpoint_writes", "checkpoint_blobs"] if self.is_postgres else ["writes"]
        found = [self.execute(f"SELECT * FROM {table}") for table in ("checkpoints", *tables)]
        return sorted(repr(row) for rows in found for row in rows)

    def schema(self):
        """Its tables, columns, indexes and migrations."""
        if not self.is_postgres:
            return self.execute("SELECT sql FROM sqlite_master ORDER BY name")
        return self.execute(
            """SELECT concat_ws(' ', table_name, column_name, data_type)
            FROM information_schema.columns WHERE table_schema = 'public'
            UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
            UNION SELECT v::text FROM checkpoint_migrations ORDER BY 1"""
        )


class OldReviews(Reviews):
    """The dashboard's usual actions, with graphs that run in the application's interpreter."""

    preloaded = ()

    def spec(self, target, **changes):
        """The graph's name is its attribute's. `python=""` is for timetravel's own interpreter."""
        changes = {"python": self.app.python, **changes}
        return replace(spec_from_target(target, REPOSITORY), **changes)

    def pause(self, target, value, thread_id="t-1", **options):
        """Loads a graph, runs it until it pauses, and gives the first review that this opens."""
        self.start(target, value, thread_id, **options)
        return self.waiting(thread_id)[0]

    def start(self, target, value, thread_id="t-1", **options):
        """Loads a graph unless one of its name is loaded, runs it, and archives the thread."""
        if (spec := self.spec(target)).name not in self.specs:
            self.load(*self.specs.values(), spec)
        try:
            return self.app.start(target, value, thread_id=thread_id, **options)
        finally:
            self.sync()

    def succeed(self, review=None, **proposal):
        """Decides a review, by default the first that waits. Its run must have nothing to say."""
        run = self.carry_out(review or self.waiting()[0], **proposal)
        assert (run.status, run.result.get("warnings", [])) == ("succeeded", []), (
            run.error + run.traceback
        )
        return run

    def act(self, intent, **options):
        """Carries out a live action, which must succeed."""
        run = operate(actor=OPERATOR, thread=self.thread(), intent=intent, reason="why", **options)
        self.drain()
        run.refresh_from_db()
        assert run.status == "succeeded", run.error + run.traceback
        return run


@pytest.fixture(scope="session")
def application_processes():
    with Processes() as processes:
        yield processes


@pytest.fixture(params=SETUPS)
def setup(request):
    """A version, with "-postgres" after it for that kind of store."""
    return request.param


@contextmanager
def _address(request, store, folder):
    if store:
        with request.getfixturevalue(store).database() as url:
            yield url
    else:
        yield str(folder / "store.sqlite")


@pytest.fixture
def old_app(request, setup, application_processes, tmp_path):
    """An application with an empty store, on each of `SETUPS` unless the test has `on`."""
    version, _, store = setup.partition("-")
    with _address(request, store, tmp_path) as address:
        yield OldApplication(application_processes, version, address, tmp_path)


@pytest.fixture
def old(archive, old_app, host):
    """`old_app`, attached as the source "bank"."""
    with OldReviews(old_app, host) as found:
        yield found
