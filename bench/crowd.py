"""People who browse a server at the same time, each signed in under their own name."""

import http.client
import io
import os
import random
import re
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote

import workload
from harness import Installation, sign_in

THINKING = 2.0, 8.0  # seconds between two pages
_THREAD = re.compile(r'href="/(threads/\d+/[^"]*)"')


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def _print_links(url: str, count: int) -> None:
    """In a process of its own, since the command takes a second to start."""
    import django
    from django.core.management import call_command

    os.environ["DJANGO_SETTINGS_MODULE"] = "timetravel.settings"
    django.setup()
    for number in range(count):
        printed = io.StringIO()
        call_command("user", "add", f"visitor-{number}", role=["reviewer"], url=url, stdout=printed)
        print(printed.getvalue().strip())


def _next_page(rng: random.Random, threads: list[str]) -> str:
    pages = [
        "threads/",
        f"threads/?status={rng.choice(['interrupted', 'failed', 'done'])}",
        "reviews/",
        f"threads/?q={quote(rng.choice(workload.WORDS[:500]))}",
        f"threads/?q=ORD-{rng.randrange(1000):05}",
    ]
    return rng.choice(threads if threads and rng.random() < 0.4 else pages)


def _browse(link: str, url: str, seed: int, stop: threading.Event, tally: Tally) -> None:
    rng, threads = random.Random(seed), []
    browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
    address, pause = link, rng.uniform(0, THINKING[1])
    while not stop.wait(pause):
        began = time.perf_counter()
        try:
            if address == link:
                sign_in(browser, link)
                address = f"{url}threads/"
            with browser.open(address, timeout=30) as reply:
                page = reply.read().decode()
            if 'class="me"' not in page:
                tally.errors.append("a page without the visitor's name")
            threads = [path.replace("&amp;", "&") for path in _THREAD.findall(page)] or threads
        except (OSError, http.client.HTTPException) as error:
            tally.errors.append(f"{'signing in' if address == link else address}: {error}")
        tally.seconds.append(time.perf_counter() - began)
        address, pause = url + _next_page(rng, threads), rng.uniform(*THINKING)


@contextmanager
def browsing(site: Installation, url: str, people: int) -> Iterator[Tally]:
    command = [sys.executable, __file__, url, str(people)]
    links = subprocess.check_output(command, env=site.env, text=True).split()
    stop, tally = threading.Event(), Tally()
    crowd = [
        threading.Thread(target=_browse, args=(link, url, seed, stop, tally))
        for seed, link in enumerate(links)
    ]
    for person in crowd:
        person.start()
    try:
        yield tally
    finally:
        stop.set()
        for person in crowd:
            person.join()


if __name__ == "__main__":
    _print_links(sys.argv[1], int(sys.argv[2]))
