"""Whatever a provider or an application stores as a chat shows as one, and can be searched."""

import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import TodoListMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.func import entrypoint
from langgraph.types import interrupt

from tests.support.reviews import signed_in
from tests.threads import agents
from tests.threads.graphs import line, words
from tests.threads.test_pages import words as all_words
from timetravel.conf import MaskingConfig
from timetravel.formats.chat import read_message, replies_of, requests_of, said_in
from timetravel.markup import Markup
from timetravel.threads.story import Gist

SUMMARY = [{"type": "summary_text", "text": "One"}, {"type": "summary_text", "text": "Two"}]
URL = "https://shop.example/terms"


def part(kind, **fields):
    return {"type": kind, **fields}


def found(reader, phrase):
    return len(reader.api.get("threads/", q=phrase)[1]["results"])


def said(message):
    return [(block.kind, block.text) for block in said_in(read_message(message.model_dump()))]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (part("refusal", refusal="No"), [("refusal", "No")]),
        (part("reasoning", summary=SUMMARY), [("reasoning", "One\n\nTwo")]),
        (part("reasoning_content", reasoning_content={"text": "Hm"}), [("reasoning", "Hm")]),
        ({"reasoningContent": {"reasoningText": {"text": "Hm"}}}, [("reasoning", "Hm")]),
        (part("thinking", thinking=[part("text", text="Hm")]), [("reasoning", "Hm")]),
        (part("text", text="Hm", thought=True), [("reasoning", "Hm")]),
        (part("redacted_thinking", data="AAAA"), [("reasoning", "")]),
        (part("non_standard", value=part("refusal", refusal="No")), [("refusal", "No")]),
        (part("text-plain", text="Terms", mime_type="text/plain"), [("document", "Terms")]),
        (part("text-plain", base64="AAAA", title="a.txt"), [("file", "a.txt")]),
        (part("document", source=part("text", data="Terms")), [("document", "Terms")]),
        (part("document", source=part("base64", data="AAAA"), title="a"), [("file", "a")]),
        ({"document": {"name": "a", "source": {"text": "Terms"}}}, [("document", "Terms")]),
        ({"image": {"format": "png", "source": {"bytes": b"1"}}}, [("image", "image/png")]),
        (part("media", mime_type="audio/wav", data="AAAA"), [("file", "audio/wav")]),
        (
            part("audio", base64="AAAA", mime_type="audio/wav", extras={"transcript": "Hi"}),
            [("file", "audio/wav"), ("transcript", "Hi")],
        ),
        (
            part("text", text="Yes", annotations=[part("citation", url=URL, title="Terms")] * 2),
            [("text", "Yes"), ("source", "Terms")],
        ),
        ({"text": "Hi"}, [("text", "Hi")]),
        ({"cachePoint": {"type": "default"}}, []),
        (part("hologram"), [("data", "hologram")]),
    ],
)
def test_each_providers_parts_are_read(content, expected):
    assert said(AIMessage([content])) == expected


def test_what_providers_keep_beside_the_content_is_read():
    extra = {"reasoning": {"summary": SUMMARY}, "audio": {"data": "AAAA", "transcript": "Hi"}}
    assert said(AIMessage("", additional_kwargs=extra)) == [
        ("reasoning", "One\n\nTwo"),
        ("transcript", "Hi"),
    ]
    stop = {"stop_reason": "refusal", "stop_details": {"explanation": "Not that."}}
    assert said(AIMessage("", response_metadata=stop)) == [("refusal", "Not that.")]
    assert said(AIMessage("Hi", additional_kwargs={"refusal": None})) == [("text", "Hi")]


@pytest.mark.parametrize(
    ("content", "name", "failed"),
    [
        ([part("web_search_call", id="1", status="completed", action={})], "web_search", False),
        ([part("mcp_call", id="1", name="ask", arguments="{}", error="down")], "ask", True),
        (
            [
                part("server_tool_use", id="1", name="web_fetch", input={}),
                part(
                    "web_fetch_tool_result",
                    tool_use_id="1",
                    content=part("web_fetch_tool_result_error"),
                ),
            ],
            "web_fetch",
            True,
        ),
        (
            [
                part("executable_code", executable_code="1 + 1"),
                part("code_execution_result", code_execution_result="2", outcome=1),
            ],
            "code_execution",
            False,
        ),
    ],
)
def test_a_tool_that_the_provider_ran_is_a_call_with_its_result(content, name, failed):
    message = read_message({"role": "assistant", "content": content})
    (request,), (reply,) = requests_of(message), replies_of(message)
    assert (request.name, reply.call_id, reply.failed) == (name, request.id, failed)
    assert said_in(message) == [] and f"Calls <code>{name}</code>" in Markup().value(message.fields)


def test_refusals_transcripts_and_documents_show_are_masked_and_are_found(reader):
    terms = part("text-plain", text="Kettles are final sale", title="Terms", mime_type="text/plain")
    extra = {"refusal": "I decline, password=hunter22", "audio": {"transcript": "Spoken aloud"}}
    graph = line(model={"messages": [AIMessage("", additional_kwargs=extra)]})
    thread = reader.run(graph, {"messages": [HumanMessage([terms])]})
    for tab in ("conversation", "state"):
        shown = words(reader.page(tab))
        assert "Document Terms Kettles are final sale" in shown and "hunter22" not in shown
        assert "Spoken Spoken aloud Refused I decline" in shown
    assert Gist(thread).outcome.startswith("“Spoken aloud I decline, password=***")
    phrases = "final sale", "decline", "aloud", "hunter22"
    assert [found(reader, phrase) for phrase in phrases] == [1, 1, 1, 0]


def test_an_entrypoints_saved_chat_shows_with_the_turn_that_is_under_way(reader, configure):
    @entrypoint()
    def chat(given, *, previous=None):
        if given[0].content == "Refund my kettle":
            interrupt("Refund?")
        return entrypoint.final(value=1, save=[*(previous or []), *given, AIMessage("Duly noted")])

    def turns():
        return [(t["blocks"][0]["text"], t["mark"]) for t in reader.get("conversation")["results"]]

    reader.run(chat, [HumanMessage("Hello")])
    assert turns() == [("Hello", "new"), ("Duly noted", "new")]
    for tab in ("state", "changes"):
        assert "saved for the next call" in words(reader.page(tab))
    thread = reader.run(chat, [HumanMessage("Refund my kettle")])
    assert turns() == [("Hello", None), ("Duly noted", None), ("Refund my kettle", "new")]
    assert found(reader, "duly noted") == found(reader, "kettle") == 1
    review = thread.reviews.get().get_absolute_url()
    latest = all_words(reader.client.get(review)).partition("Latest messages")[2]
    assert "AI Duly noted" in latest and "Human Refund my kettle" in latest
    configure(masking=MaskingConfig(fields=["messages"]))
    assert "kettle" not in all_words(reader.client.get(review)) + words(reader.page("conversation"))


def test_bare_texts_and_pairs_are_a_persons_messages_under_deepagents_reducer(reader):
    deep = agents.deep_agent()
    for given in ("Hello", ("user", "Again"), [("user", "My kettle is dented")]):
        thread = reader.run(deep, {"messages": given})
    turns = reader.get("conversation")["results"]
    asked = [turn["blocks"][0]["text"] for turn in turns if turn["role"] == "human"]
    assert (asked, len(turns)) == (["Hello", "Again", "My kettle is dented"], 6)
    assert reader.get("conversation", **reader.at(0))["results"][0]["role"] == "human"
    shown = all_words(signed_in("reviewer").get(thread.reviews.get().get_absolute_url()))
    assert "Latest messages Human Again" in shown and "Human My kettle is dented" in shown


def planning_agent():
    def todos(*statuses):
        tasks = zip(("Draft the plan", "Book the hotel"), statuses, strict=False)
        return "write_todos", {"todos": [{"content": t, "status": s} for t, s in tasks]}

    write = "write_file", {"file_path": "/plan.md", "content": "Go to Oslo first\nThen to Rome"}
    edit = "edit_file", {"file_path": "/plan.md", "old_string": "Oslo", "new_string": "Bern"}
    rounds = {"Plan": [[todos("in_progress"), write], [todos("completed", "pending"), edit]]}
    return create_deep_agent(agents.Script(rounds=rounds), middleware=[TodoListMiddleware()])


def test_an_agents_files_and_to_do_list_read_as_such_in_the_state_and_its_changes(reader):
    thread = reader.run(planning_agent(), agents.say("Plan"))
    shown = words(reader.page("state"))
    assert "todos completed Draft the plan pending Book the hotel" in shown
    assert "/plan.md 2 lines · 29 bytes · written" in shown and "modified_at" not in shown
    steps = thread.checkpoint_set.order_by("-checkpoint_id")
    edit = next(step for step in steps if "files" in step.summary.get("changed", ()))
    page = reader.page("changes", edit.checkpoint_id)
    assert "completed Draft the plan was in progress pending Book the hotel new" in words(page)
    assert '<ins class="added"><span class="word">Bern' in page.text
    assert "modified_at" not in page.text
