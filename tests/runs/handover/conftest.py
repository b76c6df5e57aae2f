import copy
import threading
from decimal import Decimal

import pytest
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application

from tests.support import bank
from tests.support.reviews import REVIEWER
from timetravel import conf
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.client import Application
from timetravel.models import Review
from timetravel.reviews.actions import decide
from timetravel.reviews.validation import Proposal
from timetravel.sources.actions import attach


class Quiet(WSGIRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(archive):
    """The dashboard's routes on loopback, with no sync and no chores unless the test runs them."""
    with ThreadedWSGIServer(("127.0.0.1", 0), Quiet) as server:
        server.daemon_threads = False
        server.set_app(get_wsgi_application())
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Owner:
    """An application that carries out its own decisions. The dashboard has loaded no graph."""

    def __init__(self, app, url):
        self.app, self.saver = app, app.saver
        token = create_token(actor=SHELL, name="bank", role="application", sources=["bank"])
        self.to = {"url": url, "token": token, "source": "bank", "timeout": 60}
        self.client = Application(**self.to)

    def graph(self, name):
        graph = copy.copy(getattr(bank, name))
        graph.checkpointer = self.saver
        return graph

    def pause(self, name, thread_id="t-1"):
        values = {"amount": Decimal("250.00"), "risk_score": 0.1, "log": ["start"]}
        self.graph(name).invoke(values, self.app.config(thread_id, order_id="ORD-7"))
        return self.waiting(thread_id)

    def waiting(self, thread_id="t-1"):
        keys = [review["id"] for review in self.client.pending(thread_id).reviews]
        return list(Review.objects.filter(pk__in=keys).order_by("node"))

    def decide(self, review, confirm_repeat=False, **proposal):
        """The run, and the event by which the application hears of it."""
        asked = {"proposal": Proposal(**proposal), "confirm_repeat": confirm_repeat}
        run = decide(actor=REVIEWER, review=review, **asked)
        return run, next(event for event in self.client.decisions() if event.run == run.pk)

    def resume(self, decision, name):
        return self.client.resume(decision, self.graph(name), self.app.config(decision.thread_id))


@pytest.fixture
def owner(request, app, site, configure):
    """Its saver is mirrored, unless the test asks for "attached"."""
    options = conf.SourceConfig(hand_over=True, interrupt_before=["transfer_funds"])
    configure(sources={"bank": options})
    found = Owner(app, site)
    if getattr(request, "param", "mirrored") == "attached":
        attach(actor=SHELL, address=app.address, name="bank")
        yield found
    else:
        with found.client.mirror(app.saver) as found.saver:
            yield found
