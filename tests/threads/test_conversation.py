import re

import pytest
from langchain_core.messages import RemoveMessage, ToolMessage
from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

from tests.threads.graphs import OPENING, PIXEL, agent, ai, chatter, line, words
from timetravel.formats.chat import parsed
from timetravel.markup import render
from timetravel.threads import conversation


def calls_in(reply):
    return [
        (call["name"], call["status"], call["result"] and call["result"]["blocks"][0]["text"])
        for turn in reply["results"]
        for call in turn["tool_calls"]
    ]


def test_each_tool_call_is_shown_with_its_own_result_or_the_lack_of_one(reader):
    reader.run(agent, OPENING)
    reply = reader.get("conversation")
    assert [(turn["role"], turn["mark"]) for turn in reply["results"]] == [
        ("system", None),
        ("human", None),
        ("ai", None),
        ("ai", "new"),
    ]
    assert calls_in(reply) == [
        ("get_order", "answered", '{"item": "coat", "total": 180}'),
        ("get_rate", "failed", "The rate service is down"),
        ("send_mail", "unanswered", None),
    ]
    assert {call[1] for call in calls_in(reader.get("conversation", **reader.at(1)))} == {
        "unanswered"
    }
    shown = words(reader.page("conversation", **reader.at(2)))
    assert "The tool failed new in this step" in shown
    assert "send_mail no result at this step" in shown


def test_every_kind_of_content_shows_and_only_embedded_images_load(reader):
    reader.run(agent, OPENING)
    page = reader.page("conversation")
    for text in (
        "Where is my *refund*? <b>Now</b>",
        "Image, not loaded https://shop.example/coat.png",
        "Image, not loaded receipt https://shop.example/receipt.png",
        "File, not shown a.pdf about 3 kB",
        "type hologram depth 3",
        "Reasoning I need the order.",
    ):
        assert text in words(page)
    chat = page.content.decode().partition('class="chat"')[2]
    assert re.findall(r'<img src="([^"]*)', chat) == [f"data:image/png;base64,{PIXEL}"]
    assert "<strong>on its way</strong>" in chat and "style=" not in chat


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> <img src=x onerror=alert(1)>",
        "[a](javascript:alert(1)) [b](JaVaScRiPt&#58;alert(1)) <vbscript:x>",
        "[a](/sign-out/) [b](//shop.example) [c](data:text/html,x)",
        "![a](data:image/svg+xml,x)",
        "[hidden]: https://shop.example 'words'",
        "pay &#x202e;001 or \u202e001",
    ],
)
def test_markdown_leaves_as_text_whatever_could_run_load_or_mislead(text):
    html = render(text)
    assert re.findall(r"<\w+", html) == ["<p"] and "\u202e" not in html


def test_dicts_tuples_and_providers_own_formats_read_as_a_chat(reader):
    function = {"name": "openai", "arguments": '{"city": "Oslo"}'}
    raw = [
        ("user", "Hello"),
        {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "4 C"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "claude"}]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": "no", "is_error": True}
            ],
        },
        ToolMessage("lost", tool_call_id="2"),
        ai("", invalid_tool_calls=[{"id": "3", "name": "broken", "args": "{", "error": "bad"}]),
        42,
    ]
    reader.run(line(only={"raw": raw}), {"messages": [("user", "Another list")]})
    reply = reader.get("conversation", field="raw")
    assert reply["fields"] == ["messages", "raw"]
    assert [turn["role"] for turn in reply["results"]] == [
        "human",
        "ai",
        "ai",
        "tool",
        "ai",
        "other",
    ]
    assert calls_in(reply) == [
        ("openai", "answered", "4 C"),
        ("claude", "failed", "no"),
        ("broken", "invalid", None),
    ]
    assert reply["results"][1]["tool_calls"][0]["arguments"] == {"city": "Oslo"}
    shown = words(reader.page("conversation", field="raw"))
    assert "its call is not among these messages" in shown
    assert "No message records its token usage" in shown


@pytest.mark.parametrize("text", ['{"total": 19.90}', '{"a": 1, "a": 2}', "[NaN]", "[" * 5000])
def test_json_that_parsing_would_alter_stays_as_the_tool_wrote_it(text):
    assert parsed(text) == text


def test_tokens_count_once_through_subgraphs_edits_and_removal(reader, monkeypatch):
    graph = line(
        first={"messages": [ai("One", "one", (100, 1))]},
        inner=line(second=lambda state: {"messages": [ai("Two", None, (20, 2))]}),
        edit={"messages": [ai("One, edited", "one", (100, 1))]},
        forget={"messages": [RemoveMessage("one"), ai("Three", "three", (3, 3))]},
    )
    reader.run(graph, {"messages": [("user", "Hi")]})
    reply = reader.get("conversation")
    totals = {name: (used["input"], used["output"]) for name, used in reply["usage"].items()}
    assert (totals, reply["removed"]) == ({"step": (3, 3), "thread": (123, 6)}, 1)
    edited = reader.get("conversation", **reader.at(3))
    assert [turn["mark"] for turn in edited["results"]] == [None, "edited", None]
    assert edited["usage"] == {"step": None, "thread": reply["usage"]["thread"]}
    monkeypatch.setattr(conversation, "MAX_DECODED_BYTES", 1)
    assert "whole thread at least" in words(reader.page("conversation"))


def test_a_subgraph_without_messages_shows_those_of_its_caller(reader):
    class Inner(TypedDict):
        topic: str

    inner = StateGraph(Inner).add_node("work", lambda _: {"topic": "b"}).add_edge(START, "work")
    reader.run(line(call=inner.compile()), {"messages": [("user", "Hello")], "topic": "a"})
    shown = words(reader.page("conversation", **reader.at(1, inner=True)))
    assert "the enclosing graph's" in shown and "Hello" in shown
    assert "There are no messages" in words(reader.page("conversation", **reader.at(-1)))


@pytest.mark.slow
def test_a_long_chat_comes_in_windows_that_leave_nothing_out(reader):
    reader.run(chatter, {"left": 45})
    pages = reader.pages("conversation", limit=20)
    assert [turn["index"] for page in reversed(pages) for turn in page] == list(range(45))
    newest = words(reader.page("conversation"))
    assert "15 earlier" in newest and newest.count("Reply number") == 30
    oldest = words(reader.page("conversation", before=15))
    assert "30 later" in oldest and oldest.count("Reply number") == 15


@pytest.mark.slow
def test_a_message_of_five_megabytes_is_cut_and_says_so(reader):
    reader.run(line(talk={"messages": [ai("word " * 10**6, "big")]}), {"left": 0})
    assert "4,992,000 more characters not shown" in words(reader.page("conversation"))
    for tab, query in (
        ("conversation", {}),
        ("blame", {}),
        ("blame", {"field": "messages"}),
        ("blame", {"field": "messages", "message": "big"}),
    ):
        assert len(reader.page(tab, **query).content) < 50_000
