"""`langgraph dev` and Aegra on loopback, serving the application in `served/`.

Each has an environment of its own, which `make test-all` builds. A server is started once and
shared, so a test makes threads of its own and expects to find others' beside them.
"""

import json
import os
import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support.dashboards import wait_for
from tests.support.servers import free_port

SERVED = Path(__file__).with_name("served")
ENVIRONMENTS = Path(__file__).parents[2] / ".venv" / "servers"
GRAPHS = ("payment", "breakpoint", "unasked", "nested", "signoff", "form", "agent")
GRAPHS += ("delegating", "invoice", "spread", "counter", "batched")
QUIET = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_TARGETS": "",
    "OTEL_SDK_DISABLED": "true",
    "CRON_ENABLED": "false",
    "LOG_LEVEL": "WARNING",
}

on_both_servers = pytest.mark.parametrize("server", ["langgraph", "aegra"], indirect=True)
on_both_guarded_servers = pytest.mark.parametrize(
    "guarded_server", ["langgraph", "aegra"], indirect=True
)


class Server:
    """A running server, and what its application's own client would do with it.

    `database` is the address of Aegra's Postgres. With `auth`, `http` acts as the user alice.
    """

    def __init__(self, kind, folder, *, database=None, auth=False, **settings):
        self.kind, self.folder, self.database = kind, folder, database
        self.bin = ENVIRONMENTS / kind / "bin"
        if not self.bin.is_dir():
            missing = pytest.fail if os.environ.get("CI") else pytest.skip
            missing(f"The server is not installed. Run: make .venv/servers/{kind}/installed")
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"x-api-key": "key-alice"} if auth else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        for name in ("graphs.py", "auth.py", "saver.py"):
            shutil.copy(SERVED / name, folder)
        graphs = {name: f"./graphs.py:{name}" for name in GRAPHS}
        settings |= {"auth": {"path": "./auth.py:auth"}} if auth else {}
        config = {"dependencies": ["."], "graphs": graphs} | settings
        (folder / f"{kind}.json").write_text(json.dumps(config))

    def launch(self):
        if self.kind == "aegra":
            command = [self.bin / "uvicorn", "aegra_api.main:app"]
        else:
            command = [self.bin / "langgraph", "dev", "--no-browser", "--no-reload"]
            command += ["--allow-blocking", "--n-jobs-per-worker", "8"]
        env = QUIET | {"PATH": f"{self.bin}:{os.defpath}", "HOME": str(self.folder)}
        env |= {"DATABASE_URL": self.database} if self.database else {}
        log = self.folder / "server.log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(self.port)],
                cwd=self.folder,
                env=env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def answers():
            assert self.process.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                return self.http.post("/assistants/search", json={}).json()

        wait_for(answers, timeout=180)

    def stop(self, how=signal.SIGKILL):
        """SIGINT lets `langgraph dev` save its threads, for the next `launch`."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, how)
        self.process.wait(60)

    def call(self, method, path, body=None):
        reply = self.http.request(method, path, json=body)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def emptied(self):
        """The server without the threads of earlier tests, which attaching it would read."""
        while threads := self.call("POST", "/threads/search", {"limit": 100}):
            for thread in threads:
                self.call("DELETE", f"/threads/{thread['thread_id']}")
        return self

    def start(self, graph, values=None, *, metadata=None, thread_id=None, **options):
        """The ID of a new thread, whose first run has paused or ended. `options` are the run's."""
        thread_id = thread_id or str(uuid.uuid4())
        metadata = {"order_id": "ORD-7"} if metadata is None else metadata
        self.call("POST", "/threads", {"thread_id": thread_id, "metadata": metadata})
        if values is None:
            asked = {"messages": [{"role": "user", "content": "Refund my order"}]}
            values = asked if graph in ("agent", "delegating") else {"amount": 250}
        self.run(thread_id, graph, input=values, **options)
        return thread_id

    def run(self, thread_id, graph, **options):
        """Makes a run, such as one with `command={"resume": True}`, and waits for its end."""
        made = self.call("POST", f"/threads/{thread_id}/runs", {"assistant_id": graph} | options)
        path = f"/threads/{thread_id}/runs/{made['run_id']}"
        wait_for(lambda: self.call("GET", path)["status"] not in ("pending", "running"))
        wait_for(lambda: self.status(thread_id) != "busy")
        return self.call("GET", path)

    def status(self, thread_id):
        return self.call("GET", f"/threads/{thread_id}")["status"]

    def state(self, thread_id):
        return self.call("GET", f"/threads/{thread_id}/state")

    def runs(self, thread_id):
        return self.call("GET", f"/threads/{thread_id}/runs?limit=100")

    def payments(self, thread_id):
        ledger = self.folder / "ledger"
        lines = ledger.read_text().splitlines() if ledger.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["thread"] == thread_id]

    @contextmanager
    def fault(self, kind, thread_id):
        """Meanwhile the thread's payment does not happen (`fail`), or does not return (`hang`)."""
        sign = self.folder / f"{kind}-{thread_id}"
        sign.touch()
        try:
            yield
        finally:
            sign.unlink()


@contextmanager
def run_server(kind, folder, postgres=None, **options):
    """A new server. Aegra needs `postgres`; other options than `auth` go into its JSON file."""
    with ExitStack() as stack:
        database = stack.enter_context(postgres.database()) if kind == "aegra" else None
        server = Server(kind, folder, database=database, **options)
        stack.enter_context(server.http)
        stack.callback(server.stop)
        server.launch()
        yield server


@pytest.fixture(scope="session")
def shared_server(postgres, tmp_path_factory):
    """Gives the session's server of a kind, which is started when it is first asked for."""
    started = {}
    with ExitStack() as stack:

        def get(kind, auth=False):
            if (kind, auth) not in started:
                running = run_server(kind, tmp_path_factory.mktemp(kind), postgres, auth=auth)
                started[kind, auth] = stack.enter_context(running)
            return started[kind, auth]

        yield get


@pytest.fixture
def server(request, shared_server):
    """`langgraph dev`, unless `on_both_servers`."""
    return shared_server(getattr(request, "param", "langgraph"))


@pytest.fixture
def guarded_server(request, shared_server):
    """Like `server`, with the custom authentication of `served/auth.py`."""
    return shared_server(getattr(request, "param", "langgraph"), auth=True)


@pytest.fixture
def aegra(shared_server):
    return shared_server("aegra")
