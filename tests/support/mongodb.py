"""Throwaway MongoDB servers on loopback, and an application that saves to one.

The driver is imported where it is used, so that other tests run without the extra.
"""

import socket
import subprocess
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import pytest

from tests.support.apps import REPOSITORY, Application
from tests.support.dashboards import wait_for
from tests.support.servers import free_port, program, server_folder

PASSWORD = "root-planted"
INSTALLED = REPOSITORY / ".venv" / "mongodb" / "bin" / "mongod"
_PARAMETERS = {
    "diagnosticDataCollectionEnabled": "false",
    "scramSHA256IterationCount": 5000,
    "ttlMonitorSleepSecs": 1,
    "shutdownTimeoutMillisForSignaledShutdown": 0,
}

on_mongodb = pytest.mark.parametrize("app", ["mongodb"], indirect=True)
on_both_mongodbs = pytest.mark.parametrize("app", ["mongodb", "mongodb_set"], indirect=True)


class Mongod:
    """A server that stands alone, or a replica set of one. Every client needs a password."""

    def __init__(self, folder, *, replica_set):
        self.port, self.folder, self.replica_set = free_port(), folder, replica_set
        self.data = folder / "data"
        self.data.mkdir()
        (folder / "key").write_text("a" * 16)
        (folder / "key").chmod(0o600)

    def url(self, database="", login=f"root:{PASSWORD}"):
        return f"mongodb://{login}@127.0.0.1:{self.port}/{database}?authSource=admin"

    def launch(self):
        from pymongo import MongoClient
        from pymongo.errors import PyMongoError

        is_new = not any(self.data.iterdir())
        command = [INSTALLED if INSTALLED.exists() else program("mongod"), "--auth"]
        command += ["--bind_ip", "127.0.0.1", "--port", str(self.port), "--nounixsocket"]
        command += ["--dbpath", self.data, "--wiredTigerCacheSizeGB", "0.25"]
        command += [f"--setParameter={name}={value}" for name, value in _PARAMETERS.items()]
        if self.replica_set:
            command += ["--replSet", "one", "--keyFile", self.folder / "key", "--oplogSize", "64"]
        with (log := self.folder / "log").open("a") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        options = {"serverSelectionTimeoutMS": 100, "directConnection": True}
        with MongoClient("127.0.0.1", self.port, **options) as local:

            def hello():
                assert self.process.poll() is None, log.read_text()[-2000:]
                with suppress(PyMongoError):
                    return local.admin.command("hello")
                return {}

            wait_for(hello)
            if is_new and self.replica_set:
                members = [{"_id": 0, "host": f"127.0.0.1:{self.port}"}]
                local.admin.command("replSetInitiate", {"_id": "one", "members": members})
            wait_for(lambda: hello().get("isWritablePrimary"))
            if is_new:
                local.admin.command("createUser", "root", pwd=PASSWORD, roles=["root"])
        self.client = MongoClient(self.url())

    def stop(self, *, clean=False):
        self.client.close()
        self.process.terminate() if clean else self.process.kill()
        self.process.wait(60)

    @contextmanager
    def database(self):
        name = f"db_{uuid.uuid4().hex[:12]}"
        try:
            yield self.url(name)
        finally:
            self.client.drop_database(name)


@contextmanager
def run_mongod(*, replica_set=False):
    with server_folder() as folder:
        (server := Mongod(folder, replica_set=replica_set)).launch()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def mongodb():
    with run_mongod() as server:
        yield server


@pytest.fixture(scope="session")
def mongodb_set():
    with run_mongod(replica_set=True) as server:
        yield server


class MongoApplication(Application):
    """It saves to the database that its address names. `options` are the saver's."""

    is_postgres = False

    def __init__(self, address, folder, **options):
        from langgraph.checkpoint.mongodb import MongoDBSaver

        ExitStack.__init__(self)
        self.address, self.folder = address, folder
        options = {"db_name": urlsplit(address).path[1:]} | options
        self.saver = self.enter_context(MongoDBSaver.from_conn_string(address, **options))
        self.db = self.saver.db
        self.checkpoints = self.saver.checkpoint_collection
        self.writes = self.saver.writes_collection

    def rows(self):
        """Every collection's documents and indexes."""
        return {
            name: (list(self.db[name].find(sort=[("_id", 1)])), self.db[name].index_information())
            for name in self.db.list_collection_names()
        }

    def address_as(self, role, password):
        """The address for a new user who has one role, on the store's database alone."""
        name = f"{role}_{uuid.uuid4().hex[:8]}"
        roles = [{"role": role, "db": self.db.name}]
        self.saver.client.admin.command("createUser", name, pwd=password, roles=roles)
        return self.address.replace(f"root:{PASSWORD}@", f"{name}:{password}@")


class LossyProxy(ExitStack):
    """Stands before a server, and closes the connection in place of a write's reply.

    That is done once for each write that `loses` is true of, given the request's bytes.
    """

    def __init__(self, address):
        super().__init__()
        self.loses, self.lost, self._port = lambda request: False, [], urlsplit(address).port
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        ours = f":{listener.getsockname()[1]}/"
        self.address = address.replace(f":{self._port}/", ours) + "&directConnection=true"
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client = listener.accept()[0]
                server, doomed = socket.create_connection(("127.0.0.1", self._port)), []
                for arguments in ((client, server, doomed, True), (server, client, doomed, False)):
                    threading.Thread(target=self._pass, args=arguments, daemon=True).start()

    def _pass(self, sender, receiver, doomed, requests):
        with suppress(OSError), sender, sender.makefile("rb") as messages:
            while head := messages.read(4):
                message = head + messages.read(int.from_bytes(head, "little") - 4)
                if doomed:  # this is the reply, so the server has done the write
                    break
                if requests and b"\x02update\x00" in message[:40] and self.loses(message):
                    self.lost.append(message)
                    doomed.append(message)
                receiver.sendall(message)
        with suppress(OSError):
            receiver.shutdown(socket.SHUT_RDWR)
