"""What the benchmarks share: a throwaway installation, a visitor to it, and measuring a command."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg
import stores

SCRIPT = str(Path(sys.executable).with_name("timetravel"))
REPEATS = 15
# A child's peak memory starts from that of its parent, so its parent has to be a small one.
# The peaks of the child's own children are added, although a fork shares much with its parent.
_LAUNCHER = """
import os, sys, threading, time

def watch():
    while not time.sleep(0.05):
        try:
            for forked in open(f"/proc/{pid}/task/{pid}/children").read().split():
                status = open(f"/proc/{forked}/status").read()
                peaks[forked] = int(status.split("VmHWM:")[1].split()[0])
        except (OSError, IndexError):
            pass

began, peaks = time.perf_counter(), {}
pid = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)
threading.Thread(target=watch, daemon=True).start()
_, status, usage = os.wait4(pid, 0)
seconds, working = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
print("", seconds, usage.ru_maxrss + sum(peaks.values()), working)
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    mebibytes: float
    cpu_seconds: float


def clear_environment() -> None:
    for variable in [name for name in os.environ if name.startswith("TIMETRAVEL_")]:
        del os.environ[variable]
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"


def peak(pid: int | str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def measure(command: list[str], env: dict[str, str] | None = None) -> Cost:
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *command]
    done = subprocess.run(
        launch, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=False
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(command[:3])} failed.")
    *printed, seconds, kibibytes, cpu_seconds = done.stdout.split()
    timed = printed[-1] if "--peer" in command else seconds
    return Cost(float(timed), int(kibibytes) / 1024, float(cpu_seconds))


def size_of(address: str) -> int:
    if not address.startswith("postgres"):
        return Path(address).stat().st_size
    with psycopg.connect(address, autocommit=True) as database:
        database.execute("VACUUM ANALYZE")
        tables = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        return int(database.execute(tables).fetchall()[0][0])


class Installation:
    """A place for a store, and an empty archive. Both are SQLite unless a server is given."""

    def __init__(self, stack: ExitStack, server: str) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.store, self.archive = (
            stack.enter_context(stores.database(server)) if server else str(self.folder / name)
            for name in ("store.sqlite", "timetravel.sqlite3")
        )
        self.env = os.environ | {"TIMETRAVEL_HOME": str(self.folder)}
        self.env |= {"TIMETRAVEL_DATABASE_URL": self.archive} if server else {}
        self.token = self.run("token", "create", "bench", "--role", "viewer")

    def run(self, *arguments: str) -> str:
        return subprocess.check_output([SCRIPT, *arguments], env=self.env, text=True).strip()

    @contextmanager
    def served(self) -> Iterator["Visitor"]:
        command, pipes = [SCRIPT, "serve", "--port", "0"], {"stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            command, env=self.env, stdout=subprocess.PIPE, text=True, **pipes
        ) as server:
            try:
                link, url = (server.stdout.readline() for _ in range(2))
                yield Visitor(link.split()[-1], url.split()[2], self.token, server.pid)
            finally:
                server.terminate()


def sign_in(browser: urllib.request.OpenerDirector, link: str) -> None:
    """Open a one-time link, and send its form."""
    with browser.open(link, timeout=30) as reply:
        (proof,) = re.findall(rb'name="csrfmiddlewaretoken" value="(\w+)"', reply.read())
    browser.open(link, b"csrfmiddlewaretoken=" + proof, timeout=30).close()


class Visitor:
    def __init__(self, link: str, url: str, token: str, pid: int) -> None:
        self.url, self.pid = url, pid
        self.browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
        self.browser.addheaders = [("Authorization", f"Bearer {token}")]
        sign_in(self.browser, link)

    def get(self, path: str) -> tuple[float, bytes]:
        """The median time of the whole reply, and the reply."""
        times = []
        for _ in range(REPEATS):
            began = time.perf_counter()
            with self.browser.open(self.url + path) as reply:
                body = reply.read()
            times.append(time.perf_counter() - began)
        return statistics.median(times), body
