"""A gateway on loopback before a server. It notes requests, and can answer them itself."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import httpx


class Asked(NamedTuple):
    path: str
    headers: dict
    body: Any


class Reply(NamedTuple):
    status: int
    body: Any = {"detail": "Not now"}
    headers: dict = {}


class Gateway(ThreadingHTTPServer):
    """`rule` is given each request first. It returns a `Reply`, or None to pass the request on."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.asked, self.rule = [], lambda asked: None

    def handle_error(self, request, client_address):
        """A client that hangs up, or speaks TLS, is part of some tests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.asked.append(asked := Asked(self.path, headers, data and json.loads(data)))
        if (reply := self.server.rule(asked)) is None:
            got = self.server.upstream.request(
                self.command, self.path, content=data, headers=headers
            )
            reply = Reply(got.status_code, got.content)
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in ({"content-type": "application/json"} | reply.headers).items():
            self.send_header(name, value)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *parts):
        pass


@contextmanager
def gateway_to(url=""):
    upstream = httpx.Client(base_url=url, trust_env=False, timeout=60)
    with upstream, Gateway(upstream) as gateway:
        threading.Thread(target=gateway.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield gateway
        finally:
            gateway.shutdown()
