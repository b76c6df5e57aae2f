"""Servers on loopback that stand for a webhook's receiver and for a mail server."""

import json
import socket
import threading
from contextlib import contextmanager
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller
from django.db import connection
from django.utils import timezone

from timetravel.models.monitoring import Delivery
from timetravel.monitoring.tasks import send_due

SECRET = "whsec_" + "c2lnbmluZy1zZWNyZXQtZm9yLXRlc3Rz"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        server.requests.append((self.path, dict(self.headers), body))
        server.responsive.wait()
        self.send_response(server.statuses.pop(0) if server.statuses else 200)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", server.retry_after)
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@contextmanager
def receiver(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.statuses, server.retry_after = [], [], ""
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = (
            f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/hook/path-secret"
        )
        server.events = lambda: [json.loads(body) for _, _, body in server.requests]
        server.responsive = threading.Event()
        server.responsive.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.responsive.set()
            server.shutdown()


class _Inbox:
    def __init__(self):
        self.letters = []

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("gone@"):
            return "550 No such mailbox"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        letter = message_from_bytes(envelope.content, policy=policy.default)
        self.letters.append((envelope.rcpt_tos, letter))
        return "250 OK"


@contextmanager
def mail_server(**options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    inbox = _Inbox()
    inbox.port = port
    controller = Controller(inbox, hostname="127.0.0.1", port=port, ready_timeout=60, **options)
    controller.start()
    try:
        yield inbox
    finally:
        controller.stop()


def send_all():
    """One round of sending, as if every wait were over."""
    Delivery.objects.update(due_at=timezone.now())
    for sender in send_due():
        sender.join(60)


def at_once(*calls):
    """Each call's result or exception, from threads that start together."""
    results, start = [None] * len(calls), threading.Barrier(len(calls))

    def work(at):
        start.wait()
        try:
            results[at] = calls[at]()
        except Exception as error:
            results[at] = error
        finally:
            connection.close()

    threads = [threading.Thread(target=work, args=[at]) for at in range(len(calls))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    return results
