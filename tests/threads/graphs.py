"""Graphs that talk, branch and loop, and reading their threads as a person or a script would."""

import html
import operator
import re
from typing import Annotated, Any

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.types import Send
from typing_extensions import TypedDict

from tests.support.api import Api
from tests.support.reviews import signed_in
from timetravel.audit.events import SHELL
from timetravel.models import Source, Thread
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="  # noqa: E501


class Chat(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    raw: Annotated[list, operator.add]
    left: int
    topic: Any
    other: Any


def line(**updates):
    """Each node returns its update, or is a function or a graph."""
    nodes = [
        (name, (lambda state, update=update: update) if isinstance(update, dict) else update)
        for name, update in updates.items()
    ]
    return StateGraph(Chat).add_sequence(nodes).add_edge(START, nodes[0][0]).compile()


def ai(content, id=None, tokens=None, calls=(), **fields):
    if tokens:
        counts = (*tokens, sum(tokens))
        names = ("input_tokens", "output_tokens", "total_tokens")
        fields["usage_metadata"] = dict(zip(names, counts, strict=True))
    calls = [{"id": call, "name": name, "args": {"order": "ORD-7"}} for call, name in calls]
    return AIMessage(content, id=id, tool_calls=calls, **fields)


def _talk(state):
    left = state["left"]
    return {"left": left - 1, "messages": [ai(f"Reply number {left}.", f"ai-{left}", (10, 1))]}


chatter = (
    StateGraph(Chat)
    .add_node("talk", _talk)
    .add_edge(START, "talk")
    .add_conditional_edges("talk", lambda state: "talk" if state["left"] else END)
    .compile()
)

ANSWER = """## Your refund

It is **on its way**. See [the policy](https://shop.example/policy) or `ORD-7`.

| Item | Amount |
| --- | ---: |
| Coat | 241.56 |

![receipt](https://shop.example/receipt.png)"""
QUESTION = [
    {"type": "text", "text": "Where is my *refund*? <b>Now</b>"},
    {"type": "image_url", "image_url": {"url": "https://shop.example/coat.png"}},
    {"type": "image", "base64": PIXEL, "mime_type": "image/png"},
    {"type": "file", "base64": "QUJD" * 1000, "mime_type": "application/pdf", "filename": "a.pdf"},
    {"type": "hologram", "depth": 3},
]
OPENING = {"messages": [SystemMessage("Be brief."), HumanMessage(QUESTION)]}
_CALLS = [("c1", "get_order"), ("c2", "get_rate"), ("c3", "send_mail")]
_THOUGHT = [{"type": "thinking", "thinking": "I need the order."}, "Let me look."]
agent = line(
    plan={"messages": [ai(_THOUGHT, "plan", (100, 20), _CALLS)]},
    tools={
        "messages": [
            ToolMessage("The rate service is down", tool_call_id="c2", status="error"),
            ToolMessage('{"item": "coat", "total": 180}', tool_call_id="c1"),
        ]
    },
    answer={"messages": [ai(ANSWER, "answer", (200, 30))]},
)


def _research():
    builder = StateGraph(Chat)
    for name in ("plan", "search", "browse", "rank", "read_page", "write", "give_up"):
        builder.add_node(name, lambda state, name=name: {"raw": [name]})
    builder.add_node("check", lambda state: {"left": state["left"] - 1})
    builder.add_edge(START, "plan").add_edge("plan", "search").add_edge("plan", "browse")
    builder.add_edge("search", "rank").add_edge(["rank", "read_page"], "check")
    builder.add_conditional_edges("browse", lambda _: [Send("read_page", {})] * 3, ["read_page"])
    builder.add_conditional_edges(
        "check", lambda state: "plan" if state["left"] else "write", ["plan", "write", "give_up"]
    )
    return builder.add_edge("write", END).add_edge("give_up", END).compile()


research = _research()


def words(response):
    panel = response.content.decode().partition('<section id="step"')[2].partition("</section>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", panel)).split())


class Reader:
    def __init__(self, app):
        self.app, self.api, self.client = app, Api("viewer"), signed_in("viewer")

    def run(self, graph, value, thread_id="t-1", **options):
        config = self.app.config(thread_id) | {"recursion_limit": 10_000}
        self.app.graph(graph).invoke(value, config, **{"durability": "sync"} | options)
        return self.sync(thread_id)

    def sync(self, thread_id="t-1"):
        sync_source(Source.objects.first() or attach(actor=SHELL, address=self.app.address))
        self.thread = Thread.objects.get(thread_id=thread_id)
        return self.thread

    def at(self, step, inner=False):
        found = self.thread.checkpoint_set.filter(step=step).order_by("checkpoint_id")
        point = next(point for point in found if bool(point.ns) == inner)
        return {"checkpoint_id": point.checkpoint_id, "ns": point.ns}

    def get(self, view, **query):
        status, reply = self.api.get(f"threads/{self.thread.pk}/{view}/", **query)
        assert status == 200, reply
        return reply

    def pages(self, view, **query):
        replies = [self.get(view, **query)]
        while replies[-1]["next"]:
            replies.append(self.api.client.get(replies[-1]["next"]).json())
        return [reply["results"] for reply in replies]

    def page(self, tab, checkpoint_id="", **query):
        query |= {"tab": tab, "checkpoint": checkpoint_id}
        response = self.client.get(self.thread.get_absolute_url(), query)
        assert response.status_code == 200
        return response
