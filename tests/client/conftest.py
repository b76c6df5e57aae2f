import copy
import threading
import urllib.error
import urllib.request
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from langgraph.types import Command

from tests.support import archives, bank
from tests.support.dashboards import Dashboard
from timetravel.models import Source


@pytest.fixture(scope="module")
def server(sqlite_template, tmp_path_factory):
    """One real dashboard for a module. Each test keeps to a source of its own."""
    folder = tmp_path_factory.mktemp("server")
    with archives.sqlite_archive(sqlite_template, folder) as url, Dashboard(url, folder) as running:
        yield running.serve()


@pytest.fixture
def to(server, request):
    return {"url": server.url, "token": server.token, "source": request.node.name[-100:]}


@pytest.fixture
def threads(to):
    return lambda: Source.objects.get(name=to["source"]).threads.all()


@pytest.fixture
def run(tmp_path):
    """Starts a graph of the bank, or goes on with it, and gives each answer in turn."""

    def drive(saver, name, thread_id="t-1", *answers, start=True, **values):
        graph = copy.copy(getattr(bank, name))
        graph.checkpointer = saver
        config = {"configurable": {"thread_id": thread_id, "folder": str(tmp_path)}}
        inputs = [{"amount": Decimal("250.00"), "risk_score": 0.1, **values}] * start
        inputs += [Command(resume=answer) for answer in answers]
        return [graph.invoke(value, config, durability="sync") for value in inputs][-1]

    return drive


class Gateway(BaseHTTPRequestHandler):
    """Stands before the dashboard, and fails in the way that the server's `mode` names."""

    def do_POST(self):
        gateway, body = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        gateway.requests.append(self.path)
        mode = gateway.mode
        gateway.responsive.wait()
        status, reply = {"down": (503, b""), "moved": (302, b""), "alien": (200, b"<html>")}.get(
            mode
        ) or self.forward(body)
        self.send_response(502 if mode == "forgetful" else status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def forward(self, body):
        request = urllib.request.Request(self.server.target + self.path, body, dict(self.headers))
        try:
            with urllib.request.urlopen(request) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def gateway(to):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as running:
        running.target, running.mode, running.requests = to["url"], "up", []
        running.responsive = threading.Event()
        running.responsive.set()
        running.to = to | {"url": f"http://127.0.0.1:{running.server_port}"}
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.responsive.set()
        running.shutdown()
