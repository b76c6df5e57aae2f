"""An installation as the manual describes it: Postgres, Redis, a web process and two workers."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack
from http.client import HTTPException
from pathlib import Path
from typing import Any, Self

from langgraph.checkpoint.postgres import PostgresSaver

from .proxy import Proxy
from .servers import Broken, Postgres, Redis, wait_for

SCRIPT = str(Path(sys.executable).with_name("timetravel"))
WORKERS = ("worker-1", "worker-2")
SECOND = "second"  # a `serve` with a SQLite archive of its own
_FILE = Path(__file__).with_name("graphs.py")
GRAPHS = [f"--graph={name}={_FILE}:{name}" for name in ("asking", "pausing")]
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Cluster(ExitStack):
    """Each process reaches the archive through a proxy of its own, and all reach the store and
    the broker through one."""

    def __init__(self, lease: float, slots: int) -> None:
        super().__init__()
        self.lease, self.slots = lease, slots
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._logged: dict[str, int] = {}
        self._urls: dict[str, str] = {}
        self._tokens: dict[str, str] = {}

    def __enter__(self) -> Self:
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise
        return self

    def _own(self, thing: Any) -> Any:
        self.callback(thing.close)
        return thing

    def _set_up(self) -> None:
        self.folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tt-")))
        folder.chmod(0o711)
        self.archive: Postgres = self._own(Postgres(folder / "archive"))
        self.store: Postgres = self._own(Postgres(folder / "store"))
        self.redis: Redis = self._own(Redis(folder))
        self.to_archive: dict[str, Proxy] = {
            name: self._own(Proxy(self.archive.socket, name)) for name in ("", "web", *WORKERS)
        }
        self.to_store: Proxy = self._own(Proxy(self.store.socket))
        self.to_redis: Proxy = self._own(Proxy(self.redis.socket))
        self.ledger = folder / "ledger"
        self.ledger.touch()
        (folder / "timetravel.toml").write_text(
            f"lease = {self.lease}\nworkers = {self.slots}\n[sources.bank]\nurl_env = 'BANK_URL'\n"
        )
        self.store.wait()
        with PostgresSaver.from_conn_string(self.store.url) as saver:
            saver.setup()
        self.archive.wait()
        self.callback(self._end_all)
        for name in ("web", *WORKERS):  # all at once, on an empty database
            self.start(name)
        self.make_token("web")
        self.wait_ready("web", *WORKERS)

    def make_token(self, server: str) -> None:
        made = self.run("token", "create", "faults", "--role", "admin", **self._apart(server))
        if made.returncode:
            raise Broken(made.stderr)
        self._tokens[server] = made.stdout.strip()

    def _apart(self, name: str) -> dict[str, str]:
        if name != SECOND:
            return {}
        home = str(self.folder / SECOND)
        return {"TIMETRAVEL_HOME": home, "TIMETRAVEL_DATABASE_URL": "", "TIMETRAVEL_BROKER_URL": ""}

    def environment(self, name: str = "") -> dict[str, str]:
        theirs = ("TIMETRAVEL_", "CELERY_", "LANGSMITH_", "LANGCHAIN_", "DJANGO_", "PG")
        kept = {key: value for key, value in os.environ.items() if not key.startswith(theirs)}
        url = "postgresql://postgres@127.0.0.1:{}/postgres?sslmode=disable".format
        return kept | {
            "TIMETRAVEL_HOME": str(self.folder / "home"),
            "TIMETRAVEL_DATABASE_URL": url(self.to_archive.get(name, self.to_archive[""]).port),
            "TIMETRAVEL_BROKER_URL": f"redis://127.0.0.1:{self.to_redis.port}/0",
            "BANK_URL": url(self.to_store.port),
            "FAULTS_LEDGER": str(self.ledger),
            "LANGSMITH_TRACING": "false",
            # As where the application has a Celery of its own, whose broker is not to be used.
            "CELERY_BROKER_URL": "memory://",
        }

    def run(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [SCRIPT, *arguments],
            env=self.environment() | variables,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def start(self, name: str, *options: str) -> None:
        command = ["serve", "--port=0"] if name in ("web", SECOND) else ["worker"]
        with (self.folder / f"{name}.log").open("ab") as log:
            self._logged[name] = log.tell()
            self.processes[name] = subprocess.Popen(
                [SCRIPT, *command, *(options or GRAPHS)],
                env=self.environment(name) | self._apart(name),
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log(self, name: str) -> str:
        """What the process has said since it last started."""
        return (self.folder / f"{name}.log").read_bytes()[self._logged[name] :].decode()

    def wait_ready(self, *names: str) -> None:
        def ready(name: str) -> bool:
            if self.processes[name].poll() is not None:
                raise Broken(f"{name} ended by itself:\n{self.log(name)[-2000:]}")
            return "(Ctrl+C stops it)" in self.log(name)

        wait_for(lambda: all(map(ready, names)), f"{' and '.join(names)} to start")
        for name in {"web", SECOND}.intersection(names):
            self._urls[name] = re.findall(r"Serving on (\S+)/", self.log(name))[0]

    def stop(self, name: str, number: int = signal.SIGKILL) -> int:
        self._urls.pop(name, None)  # its port may go to some other program
        self.processes[name].send_signal(number)
        return self.processes[name].wait(120)

    def _end_all(self) -> None:
        for name in self.processes:
            self.stop(name)

    def api(
        self, path: str, body: Any = None, key: str = "", server: str = "web"
    ) -> tuple[int, Any]:
        """The status and the reply. The status is 0 if none came."""
        if not (url := self._urls.get(server)):
            return 0, None
        token = self._tokens[server]
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        headers |= {"Idempotency-Key": key} if key else {}
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(f"{url}/api/v1/{path}", data, headers)
            with _HTTP.open(request, timeout=60) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()
        except (OSError, ValueError, HTTPException):
            return 0, None

    def payments(self) -> list[tuple[str, int]]:
        lines = map(str.split, self.ledger.read_text().splitlines())
        return [(thread_id, int(amount)) for thread_id, amount in lines]
