"""Throwaway servers on loopback. A missing program skips the test, and fails it in CI."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

# Postgres and PgBouncer refuse to run as root.
UNPRIVILEGED = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}


def program(name, *patterns):
    """The path of an installed program, looking also where packages put it off the PATH."""
    found = [path for pattern in patterns for path in sorted(Path("/").glob(pattern))]
    path = found[-1] if found else shutil.which(name)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return str(path)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def server_folder():
    with tempfile.TemporaryDirectory(prefix="timetravel-") as folder:
        if UNPRIVILEGED:
            shutil.chown(folder, "nobody")
        yield Path(folder)


class Postgres:
    """The role `postgres` is trusted; every other role needs its password."""

    def __init__(self, port):
        self.port = port

    def url(self, database="postgres", login="postgres"):
        return f"postgresql://{login}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return None if cursor.description is None else cursor.fetchall()

    @contextmanager
    def database(self, template="template0"):
        name = f"db_{uuid.uuid4().hex[:12]}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        try:
            yield self.url(name)
        finally:
            self.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def run_postgres(copy_of=None):
    """A new cluster, or a physical copy of a running one."""
    tools = Path(program("initdb", "usr/lib/postgresql/*/bin/initdb")).resolve().parent

    def run(name, *arguments):
        subprocess.run([tools / name, *arguments], check=True, capture_output=True, **UNPRIVILEGED)

    with server_folder() as folder:
        data, port = folder / "data", free_port()
        if copy_of:
            run("pg_basebackup", "-d", copy_of.url(), "-D", data, "-c", "fast", "--no-sync")
        else:
            run("initdb", "-D", data, "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync")
        (data / "pg_hba.conf").write_text(
            "host all,replication postgres 127.0.0.1/32 trust\n"
            "host all all 127.0.0.1/32 scram-sha-256\n"
        )
        options = f"-p {port} -h 127.0.0.1 -k {folder} -c max_connections=200"
        options += " -c fsync=off -c full_page_writes=off -c jit=off -c shared_buffers=32MB"
        run("pg_ctl", "-D", data, "-o", options, "-l", folder / "log", "-w", "start")
        try:
            yield Postgres(port)
        finally:
            run("pg_ctl", "-D", data, "-m", "immediate", "-w", "stop")


@contextmanager
def run_pgbouncer(postgres):
    """The server through PgBouncer in transaction mode, with one session for all clients."""
    port = free_port()
    with server_folder() as folder:
        (folder / "pool.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        command = [program("pgbouncer", "usr/sbin/pgbouncer"), folder / "pool.ini"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **UNPRIVILEGED) as pooler:
            try:
                assert any("process up" in line for line in pooler.stderr)
                yield Postgres(port)
            finally:
                pooler.kill()
