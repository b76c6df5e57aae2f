"""The web server, and the default mode, in which its process does all other work too."""

import ctypes
import gc
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.template.loader import get_template
from django.urls import reverse
from waitress.server import create_server

from timetravel import conf
from timetravel.errors import Invalid
from timetravel.experiments.suites.runs import serve_suites
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runs.workers import Executor
from timetravel.scheduler import Scheduler, all_tasks, catch_up_with_settings, watch_requests
from timetravel.sources.uploads import MAX_UPLOAD_BYTES
from timetravel.sources.watcher import watch_sources

# Long enough for most graphs to import, so that the first page already knows their breakpoints.
_GRAPH_WAIT = 20
_M_ARENA_MAX = -8
_FIRST_PAGES = ("base", "threads/list", "threads/thread", "threads/_timeline", "threads/_step")


def listen(host: str, port: int) -> socket.socket:
    """Open the socket. Call it first, to report a port in use before anything is written."""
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


def serve(listener: socket.socket, specs: Sequence[GraphSpec], ready: Callable[[], None]) -> None:
    """Do everything in this process, until Ctrl+C or SIGTERM and the end of runs in progress."""
    serve_pages(listener, _alone(specs), ready)


def serve_pages(
    listener: socket.socket, beside: AbstractContextManager[object], ready: Callable[[], None]
) -> None:
    """Serve pages, with `beside` going on. Returns after Ctrl+C or SIGTERM, once that has ended."""
    settings.ALLOWED_HOSTS = [*settings.ALLOWED_HOSTS, listener.getsockname()[0]]
    application = get_wsgi_application()
    _warm_up()
    server = create_server(
        application,
        sockets=[listener],
        threads=8,
        ident="timetravel",
        clear_untrusted_proxy_headers=False,  # Django reads them only if TIMETRAVEL_PROXIES says so
        max_request_body_size=MAX_UPLOAD_BYTES + 2**20,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("TIMETRAVEL_BASE_URL", base_url(listener))
    conf.remember_address(os.environ["TIMETRAVEL_BASE_URL"])
    with suppress(KeyboardInterrupt), beside, listener:
        ready()
        connection.close()
        server.run()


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
    scheduler = Scheduler(all_tasks(), stop)
    scheduler.start()
    try:
        executor.published.wait(_GRAPH_WAIT)
        yield
    finally:
        stop.set()
        executor.stop()
        scheduler.finish()
        watcher.join()
        suites.join()


def _warm_up() -> None:
    """Ready the process for serving from several threads. Call it before any of them starts."""
    # glibc gives each thread a heap, which stays as large as the largest page that it served.
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    watch_requests()
    reverse("timetravel:home")  # imports every view
    for name in _FIRST_PAGES:
        get_template(f"timetravel/{name}.html")
    # All that is loaded by now stays, and a collection that walked it would stall a page.
    gc.collect()
    gc.freeze()
    gc.collect()  # the next is due in proportion to what this one keeps
