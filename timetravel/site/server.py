"""The web server, and the default mode, in which its process does all other work too."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from waitress.server import create_server

from timetravel.errors import Invalid
from timetravel.executor.workers import Executor
from timetravel.graphs.jobs import GraphSpec
from timetravel.sources.uploads import MAX_UPLOAD_BYTES
from timetravel.sources.watching import watch_sources
from timetravel.suites.running import serve_suites

from .chores import catch_up_with_settings, start_chores
from .tuning import tune

# Long enough for most graphs to import, so that the first page already knows their breakpoints.
_GRAPH_WAIT = 20


def listen(host: str, port: int) -> socket.socket:
    """Done first, so that a port in use is reported before anything is written."""
    if not 0 <= port <= 65535:
        raise Invalid(f"{port} is not a port. Choose one from 1 to 65535.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise Invalid(f"Cannot listen on {host}:{port}: {cause}. Try another --port.") from None


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _interrupt(number: int, frame: Any) -> None:
    raise KeyboardInterrupt


@contextmanager
def _alone(specs: Sequence[GraphSpec]) -> Iterator[None]:
    """All the work besides pages, in this process. Leaving waits for runs in progress."""
    executor, stop = Executor(specs), threading.Event()
    watcher = threading.Thread(target=watch_sources, args=[stop], daemon=True)
    suites = threading.Thread(target=serve_suites, args=[specs, stop], daemon=True)
    catch_up_with_settings()
    executor.start()
    watcher.start()
    suites.start()
    chores = start_chores(stop)
    try:
        executor.published.wait(_GRAPH_WAIT)
        yield
    finally:
        stop.set()
        executor.stop()
        for thread in (watcher, suites, *chores):
            thread.join()


def serve(listener: socket.socket, specs: Sequence[GraphSpec], ready: Callable[[], None]) -> None:
    """Returns after Ctrl+C or SIGTERM, once runs in progress have ended."""
    serve_pages(listener, _alone(specs), ready)


def serve_pages(
    listener: socket.socket, beside: AbstractContextManager[object], ready: Callable[[], None]
) -> None:
    """Serve pages, with `beside` going on. Returns after Ctrl+C or SIGTERM, once that has ended."""
    settings.ALLOWED_HOSTS = [*settings.ALLOWED_HOSTS, listener.getsockname()[0]]
    application = get_wsgi_application()
    tune()
    server = create_server(
        application,
        sockets=[listener],
        threads=8,
        ident="timetravel",
        clear_untrusted_proxy_headers=False,  # Django reads them only if TIMETRAVEL_PROXIES says so
        max_request_body_size=MAX_UPLOAD_BYTES + 2**20,
    )
    signal.signal(signal.SIGTERM, _interrupt)
    os.environ.setdefault("TIMETRAVEL_BASE_URL", base_url(listener))
    with suppress(KeyboardInterrupt), beside, listener:
        ready()
        connection.close()
        server.run()
