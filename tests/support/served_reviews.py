"""Deciding a real server's reviews in the test's own process, and a proxy that loses things."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from django.db import connection

from tests.support.dashboards import wait_for
from tests.support.reviews import REVIEWER
from timetravel.audit.events import SHELL
from timetravel.models import Review, Run, Thread
from timetravel.reviews.actions import decide
from timetravel.reviews.validation import Proposal
from timetravel.runs import queue
from timetravel.runs.served.execution import perform_on_server
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source

# Each server by its API, and Aegra by its Postgres with its API beside that.
on_every_way = pytest.mark.parametrize(
    "served", ["langgraph", "aegra", "aegra-tables"], indirect=True
)
on_both_apis = pytest.mark.parametrize("served", ["langgraph", "aegra"], indirect=True)


class Proxy(ThreadingHTTPServer):
    """Passes requests on to a server. `on_run` handles those that make a run, if it is set.

    It is given a function that passes the request on, and returns its reply, or None to hang up.
    """

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Passing)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.http = httpx.Client(base_url=target, trust_env=False, timeout=60)
        self.on_run, self.runs_sent = None, 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
        self.http.close()

    def handle_error(self, request, client_address):
        """A dashboard that was killed has hung up."""


class _Passing(BaseHTTPRequestHandler):
    def pass_on(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name: self.headers[name] for name in ("content-type", "x-api-key")}
        headers = {name: value for name, value in headers.items() if value}

        def send():
            return proxy.http.request(self.command, self.path, content=body, headers=headers)

        makes_run = self.command == "POST" and self.path.endswith("/runs")
        proxy.runs_sent += makes_run
        if reply := proxy.on_run(send) if makes_run and proxy.on_run else send():
            self.send_response(reply.status_code)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

    do_GET = do_POST = do_PATCH = do_DELETE = pass_on

    def log_message(self, *line):
        pass


def work_off():
    """Carries out the runs that wait for a server, as a worker would."""
    while run := queue.take_server_run() or queue.take_over_server_run():
        perform_on_server(run, threading.Event())


class ServedReviews:
    """A server that is attached through a proxy: pause its graphs, decide, and run the queue."""

    def __init__(self, server, proxy, *, by_tables=False, headers=None):
        self.server, self.proxy = server, proxy
        place = {"address": server.database, "server": proxy.url} if by_tables else {}
        place = place or {"address": proxy.url}
        self.source = attach(actor=SHELL, name="shop", headers=headers, **place)

    def sync(self):
        sync_source(self.source)

    def pause(self, graph, values=None, **options):
        """The ID of a new thread, and the first review that it opens."""
        thread_id = self.server.start(graph, values, **options)
        self.sync()
        return thread_id, self.waiting(thread_id)[0]

    def waiting(self, thread_id):
        found = Review.objects.filter(thread__thread_id=thread_id, status__in=Review.WAITING)
        return list(found.order_by("node"))

    def thread(self, thread_id):
        return Thread.objects.get(thread_id=thread_id)

    def decide(self, review, *, confirm_repeat=False, **proposal):
        proposal = Proposal(**proposal)
        return decide(
            actor=REVIEWER, review=review, proposal=proposal, confirm_repeat=confirm_repeat
        )

    def finish(self, run):
        work_off()
        return Run.objects.get(pk=run.pk)

    def carry_out(self, review, **proposal):
        run = self.finish(self.decide(review, **proposal))
        review.refresh_from_db()
        return run

    @contextmanager
    def working(self):
        """A worker in the background, which must have run out of work by the end."""

        def work():
            try:
                work_off()
            finally:
                connection.close()

        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        yield
        wait_for(lambda: not worker.is_alive())


@pytest.fixture
def served(request, archive, shared_server):
    """`langgraph dev`, unless `on_every_way` or `on_both_apis`."""
    kind, _, way = getattr(request, "param", "langgraph").partition("-")
    server = shared_server(kind).emptied()
    with Proxy(server.url) as proxy:
        yield ServedReviews(server, proxy, by_tables=bool(way))
