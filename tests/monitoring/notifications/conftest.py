import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from tests.monitoring.notifications.receivers import SECRET, receiver
from timetravel.audit.events import SHELL
from timetravel.conf import Config, read_section
from timetravel.models import Review
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source


@pytest.fixture
def hook():
    with receiver() as server:
        yield server


@pytest.fixture
def deliver(configure, monkeypatch):
    """Sets the `[delivery]` table."""
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    return lambda **table: configure(
        base_url="https://tt.example/",
        delivery=read_section(Config, {"delivery": table}).delivery,
    )


@pytest.fixture
def ask(archive, app):
    """Pauses a real graph at a question, and gives its review."""

    def pause(question="Refund 40?", thread_id="t-1"):
        builder = StateGraph(MessagesState).add_node("ask", lambda state: interrupt(question))
        graph = builder.add_edge(START, "ask").compile(checkpointer=app.saver)
        config = app.config(thread_id, order_id="ORD-7", api_key="sk-planted-secret")
        graph.invoke({"messages": []}, config)
        sync_source(attach(actor=SHELL, address=app.address, name="bank"))
        return Review.objects.get(thread__thread_id=thread_id)

    return pause
