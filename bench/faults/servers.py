"""Postgres and Redis that can be broken. They listen only on sockets in a folder of their own."""

import errno
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psycopg
import redis

T = TypeVar("T")
# Postgres refuses to run as root.
UNPRIVILEGED: dict[str, Any] = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
DISK_MIB = 384
_NAMESPACE = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec"]
# The file system is seen by no other process, and goes when the server does.
_MOUNT = (
    f'mount -t tmpfs -o size={DISK_MIB}m,mode=700 tmpfs "$0"; '
    'exec unshare --user --map-user=1 --map-group=1 "$@"'
)
# As a service manager would, this starts the server again whenever it ends.
_SUPERVISE = """
"$0/initdb" -D "$1/disk/data" -U postgres -A trust -E UTF8 --no-locale --no-sync --wal-segsize=1
: >"$1/disk/filler"
while :; do
  "$0/postgres" -D "$1/disk/data" -h '' -k "$1" -c shared_buffers=32MB -c max_wal_size=32MB \\
    -c jit=off || sleep 0.2
done
"""


class Broken(Exception):
    """The run could not go on."""


def wait_for(find: Callable[[], T], what: str, timeout: float = 120) -> T:
    deadline, pause = time.monotonic() + timeout, 0.05
    while not (found := find()):
        if time.monotonic() > deadline:
            raise Broken(f"Waited {timeout:g} seconds for {what}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.4)  # asking costs the cluster CPU
    return found


def postgres_tools() -> Path | None:
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    return Path(found[-1]).resolve().parent if found[-1] else None


@cache
def has_small_disks() -> bool:
    """Whether this machine lets a user mount a file system in a namespace of their own."""
    command = [*_NAMESPACE, _MOUNT, "/tmp", "true"]
    return bool(shutil.which("unshare")) and not (
        subprocess.run(command, capture_output=True, **UNPRIVILEGED).returncode
    )


class Postgres:
    def __init__(self, folder: Path) -> None:
        self.folder, self.socket = folder, folder / ".s.PGSQL.5432"
        for made in (folder, folder / "disk"):
            made.mkdir()
            if UNPRIVILEGED:
                shutil.chown(made, "nobody")
        command = ["sh", "-c", _SUPERVISE, str(postgres_tools()), str(folder)]
        if has_small_disks():
            command = [*_NAMESPACE, _MOUNT, str(folder / "disk"), *command]
        with folder.with_suffix(".log").open("w") as log:
            self._supervisor = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True, **UNPRIVILEGED
            )
        self.url = f"postgresql://postgres@/postgres?host={folder}"

    @property
    def _disk(self) -> Path:
        inside = f"/proc/{self._supervisor.pid}/root" if has_small_disks() else ""
        return Path(f"{inside}{self.folder}/disk")

    def query(self, statement: str, *values: Any) -> list[Any]:
        with psycopg.connect(self.url, autocommit=True, connect_timeout=5) as connection:
            cursor = connection.execute(statement, values or None)
            return [] if cursor.description is None else cursor.fetchall()

    def started_at(self) -> Any:
        with suppress(psycopg.OperationalError):
            return self.query("SELECT pg_postmaster_start_time()")[0][0]

    def wait(self) -> None:
        wait_for(self.started_at, f"{self.folder.name} to take connections")

    def _signal(self, number: int) -> None:
        os.kill(int((self._disk / "data/postmaster.pid").read_text().split()[0]), number)

    def restart(self, *, crash: bool) -> None:
        before = wait_for(self.started_at, "Postgres")
        self._signal(signal.SIGQUIT if crash else signal.SIGINT)
        wait_for(lambda: self.started_at() not in (None, before), "Postgres to restart")

    def complaints_of_space(self) -> int:
        """After a crash on a full disk, it refuses connections in other words."""
        log = self.folder.with_suffix(".log").read_text()
        return log.count("No space left on device") + log.count("could not write init file")

    @contextmanager
    def full_disk(self) -> Iterator[Callable[[], None]]:
        """Gives a function that takes whatever room the server has freed since."""
        if os.statvfs(self._disk).f_blocks * os.statvfs(self._disk).f_frsize != DISK_MIB << 20:
            raise Broken("Only the server's own small file system may be filled.")
        with (self._disk / "filler").open("r+b", buffering=0) as filler:

            def fill() -> None:
                try:
                    while filler.write(bytes(2**20)):
                        pass
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

            try:
                yield fill
            finally:
                filler.truncate(0)
        self.wait()

    def close(self) -> None:
        os.killpg(self._supervisor.pid, signal.SIGQUIT)  # the server then ends its own children
        self._supervisor.kill()
        self._supervisor.wait()
        wait_for(lambda: not self.started_at(), "Postgres to end")


class Redis:
    def __init__(self, folder: Path) -> None:
        self.socket = folder / "redis.sock"
        self.client = redis.Redis(unix_socket_path=str(self.socket), socket_timeout=10)
        self.start()

    def start(self) -> None:
        options = ["--port", "0", "--unixsocket", str(self.socket), "--save", ""]
        self.process = subprocess.Popen(
            ["redis-server", *options], cwd=self.socket.parent, stdout=subprocess.DEVNULL
        )
        wait_for(self._answers, "Redis")

    def _answers(self) -> bool:
        with suppress(redis.ConnectionError):
            return bool(self.client.ping())
        return False

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
