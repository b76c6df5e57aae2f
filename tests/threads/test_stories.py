"""What lists and timelines tell of real agents, and the derived columns that they tell it from."""

import datetime as dt
import logging
import operator
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from django.test import Client
from django.utils import timezone
from langchain.agents.middleware import before_model
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

from tests.audit.retention.support import FINAL_STAGE, apply, erase_thread, tables_with
from tests.support.api import Api
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from tests.threads import agents
from tests.threads.test_pages import listed, words
from timetravel import Checkpointer
from timetravel.accounts.tokens import create_token
from timetravel.archive import derived, sql
from timetravel.archive.history import Steps
from timetravel.archive.recipes import Rebuilder
from timetravel.archive.status import derive_outdated, derive_threads
from timetravel.audit.events import SHELL
from timetravel.conf import MaskingConfig
from timetravel.formats.channels import EDITED_CALLS
from timetravel.formats.values import MASK
from timetravel.models import Checkpoint, LogLine, Thread
from timetravel.pages import step_url
from timetravel.threads.actions import add_note
from timetravel.threads.story import Gist
from timetravel.threads.tasks import mask_threads_again
from timetravel.threads.timeline import Timeline

AGENT, DEEP = agents.agent(), agents.deep_agent()
REJECT = {"decisions": [{"type": "reject", "message": "Too much."}]}
EDIT = {"name": "credit", "args": {"account": "A-1", "cents": 90}}
EDIT = {"decisions": [{"type": "edit", "edited_action": EDIT}]}
COLUMNS = ("story", "turns", "tool_errors")
FLEET = {
    "fine": ["Hi", "A hotel in Rome", "Thanks"],
    "told": ["A hotel in Oslo", "Oslo for longer"],
    "raised": ["Charge me"],
    "waiting": ["A hotel in Oslo", "My kettle is dented"],
    "rejected": ["My kettle is dented", REJECT],
}


def talk(reviews, thread_id, *events, graph=AGENT, **options):
    """Say each text, and answer with anything else. Syncs after each."""
    for event in events:
        given = agents.say(event) if isinstance(event, str) else Command(resume=event)
        with suppress(LookupError):
            reviews.app.graph(graph).invoke(given, reviews.app.config(thread_id), **options)
        reviews.sync()
    return reviews.thread(thread_id)


def gist(thread):
    told = Gist(thread)
    return told.title, told.status, told.outcome, thread.turns, thread.tool_errors


def rows(thread, selected=None, **options):
    timeline = Timeline(thread, Steps(thread), selected or thread.head, **options)
    return [(row.title, *map(str, row.phrases)) for row in timeline.rows]


def stored_text():
    tables = ("thread", "checkpoint")
    found = [sql.query(f"SELECT story FROM timetravel_{table}") for table in tables]
    return repr([*found, sql.query("SELECT name, value FROM timetravel_tag")])


@pytest.fixture
def fleet(reviews):
    return {name: talk(reviews, name, *events) for name, events in FLEET.items()}


@pytest.mark.slow
@on_both_archives
def test_the_list_tells_what_was_asked_and_how_it_ended_and_filters_by_tools(fleet, monkeypatch):
    expected = {
        "fine": ("Hi · A hotel in Rome", "done", "“You said: Thanks”", 3, 0),
        "told": ("A hotel in Oslo", "done · 2 tool errors", "“So: supplier 47119 timed out”", 2, 2),
        "raised": (
            *("Charge me", "failed"),
            *("charge failed: LookupError('booking B-1234 has no price')", 1, 1),
        ),
        "waiting": (
            "A hotel in Oslo",
            "waits for approval",
            "credit(account A-1, cents 900)",
            2,
            1,
        ),
    }
    assert {name: gist(fleet[name]) for name in expected} == expected
    assert (Gist(fleet["rejected"]).status, fleet["rejected"].tool_errors) == ("done", 0)

    monkeypatch.setattr(Rebuilder, "__init__", lambda *given: pytest.fail("a value was read"))
    client, api = signed_in("viewer"), Api("viewer")
    page = words(client.get("/threads/"))
    assert "credit (account A-1, cents 900)" in page and "Middleware" not in page
    Thread.objects.update(updated_at=timezone.now() - dt.timedelta(days=3))
    seen = {"Timetravel-Seen": client.get("/threads/").context["stamp"]}
    assert client.get("/threads/", headers=seen).status_code == 204
    Thread.objects.filter(thread_id="fine").update(generation=0)
    assert client.get("/threads/", headers=seen).status_code == 200
    (told,) = api.get("threads/", thread_id="told")[1]["results"]
    names = ("title", "status", "outcome", "turns", "tool_errors")
    assert tuple(map(told.get, names)) == ("A hotel in Oslo", "done", *expected["told"][2:])
    for query, wanted in (
        ({"tool": "find_hotel"}, ["fine", "told", "waiting"]),
        ({"tool": "find_hotel", "tool_error": "false"}, ["fine"]),
        ({"tool": "charge", "tool_error": "true"}, ["raised"]),
        ({"tool": "credit", "tool_error": "true"}, []),
        ({"tool_error": "false"}, ["fine", "rejected"]),
        ({"finding": "tool_error"}, ["raised", "told", "waiting"]),
        ({"finding": "error"}, ["raised"]),
    ):
        found = sorted(thread["thread_id"] for thread in api.get("threads/", **query)[1]["results"])
        assert (query, found, listed(client, **query)) == (query, wanted, wanted)
    for query, hint in (({"finding": "loop"}, "Choose from"), ({"tool_error": "x"}, "true or")):
        status, reply = api.get("threads/", **query)
        assert status == 400 and hint in reply["detail"]


@pytest.mark.slow
def test_a_thread_opens_on_its_error_its_question_or_its_conversation(fleet, reviews):
    client, api = signed_in("viewer"), Api("viewer")
    fleet["earlier"] = talk(reviews, "earlier", "A hotel in Oslo", "Never mind")
    for name, title, shown in (
        ("fine", "Finished|model", "You said: Thanks"),
        ("told", "find_hotel failed", "supplier 47119 timed out"),
        ("raised", "charge failed", "booking B-1234 has no price"),
        ("waiting", "model", "asks to approve credit"),
        ("earlier", "Finished|model", "You said: Never mind"),
    ):
        reply = client.get(fleet[name].get_absolute_url())
        assert reply.context["title"] in title.split("|"), name
        assert reply.context["tab"] == "conversation" and shown in words(reply)
        assert "Middleware" not in words(reply) and "Step -1" not in words(reply)
    (finding,) = api.get(f"threads/{fleet['told'].pk}/findings/")[1]["results"]
    assert (finding["kind"], finding["title"]) == ("tool_error", "find_hotel failed 2 times")
    assert finding["others"] == 2
    assert listed(client, error=finding["error"]) == ["earlier", "told", "waiting"]
    assert api.get(f"threads/{fleet['rejected'].pk}/findings/")[1]["results"] == []


def test_the_timeline_is_grouped_by_turn_and_names_tools_questions_and_edits(reviews):
    thread = talk(reviews, "t", "A hotel in Oslo", "My kettle is dented", EDIT, "Charge me")
    told = rows(thread)
    assert told[:4] == [
        ("Turn 1", "“A hotel in Oslo”"),
        ("model", "calls find_hotel(city Oslo, nights 2)"),
        ("find_hotel", "failed: supplier 47112 timed out"),
        ("model", "“So: supplier 47112 timed out”"),
    ]
    assert (
        "model",
        "◆ asks to approve credit(account A-1, cents 900)",
        "Edited: account A-1, cents 90",
    ) in told
    assert ("credit", "credited 90") in told
    assert told[-3:] == [
        ("Turn 3", "“Charge me”"),
        ("model", "calls charge(booking B-1234)"),
        ("charge", "failed: LookupError('booking B-1234 has no price')"),
    ]
    assert len(rows(thread, everything=True)) == thread.checkpoint_count > len(told)


@pytest.mark.slow
def test_a_deep_agent_shows_its_subagent_and_counts_each_failure_once(reviews):
    thread = talk(reviews, "t", "Plan my trip", graph=DEEP)
    assert [row[0] for row in rows(thread)] == [
        *("Turn 1", "model", "write_file", "model", "task"),
        *("Subagent scout", "model", "find_hotel", "model", "model", "Finished"),
    ]
    assert ("model", "asks the subagent scout: “A hotel in Oslo”") in rows(thread)
    assert (thread.turns, thread.tool_errors) == (1, 1)
    reply = signed_in("viewer").get(thread.get_absolute_url())
    assert reply.context["selected"].ns and reply.context["title"] == "find_hotel failed"
    # Its middleware writes the whole conversation again, to answer the call that raised.
    thread = talk(reviews, "t", "Charge me", "Hello", "My kettle is dented", REJECT, graph=DEEP)
    assert (thread.turns, thread.tool_errors) == (4, 2)
    assert ("Rejected", "credit did not run: a reviewer rejected it") in rows(thread)


def test_nothing_that_matters_is_folded_and_every_checkpoint_keeps_its_address(reviews):
    graph = agents.agent(middleware=[before_model(lambda state, runtime: None, name="Idle")])
    thread, client = talk(reviews, "t", *["A hotel in Rome"] * 3, graph=graph), signed_in("admin")
    idle = [s for s in Steps(thread).values() if s.summary.get("nodes") == ["Idle.before_model"]]
    noted, warned, chatty, forked, linked, plain = idle
    add_note(actor=SHELL, thread=thread, text="Look", step=noted.key)
    for step, level in ((warned, logging.WARNING), (chatty, logging.INFO)):
        LogLine.objects.create(
            digest=str(level),
            time=step.time,
            level=level,
            message=f"Level {level}",
            thread_id="t",
            thread_digest=thread.digest,
            checkpoint_id=step.parent_id,
            node="Idle.before_model",
        )
    place = {"thread_id": "t", "checkpoint_ns": "", "checkpoint_id": forked.checkpoint_id}
    reviews.app.graph(graph).update_state({"configurable": place}, {"messages": [AIMessage("No")]})
    reviews.sync()

    def shown(query):
        reply = client.get(thread.get_absolute_url() + query)
        assert "Level 20" in words(reply)
        return {row.point.key: row for row in reply.context["timeline"].rows}

    folded = shown(step_url(linked.key))
    assert [step.key in folded for step in idle] == [True, True, False, True, True, False]
    assert folded[linked.key].is_selected and "Edit" in [row.title for row in folded.values()]
    everything = shown(step_url(plain.key, steps="all"))
    assert everything.keys() == Steps(reviews.thread("t")).keys()
    assert all("steps=all" in row.url for row in everything.values())
    assert listed(client, finding="log") == ["t"]


class Job(TypedDict, total=False):
    job_id: str
    topic: str
    score: float
    pages: Annotated[list, operator.add]


def test_a_thread_without_a_conversation_shows_its_values_and_filters_by_findings(reviews):
    builder = StateGraph(Job).add_sequence(
        [
            ("notify", lambda state: None),
            ("fetch", lambda state: {"pages": ["x" * 60_000] * ("big" in state["topic"])}),
            ("rate", lambda state: {"score": 0.75}),
            ("close", lambda state: None),
        ]
    )
    graph = reviews.app.graph(builder.add_edge(START, "notify").compile())
    for name, given, user in (
        ("small", {"topic": "green tea", "job_id": "J-1"}, "u-1"),
        ("big", {"topic": "big", "colour": "red"}, "u-1"),
        ("big", {"topic": "tea"}, "u-2"),
    ):
        graph.invoke(given, reviews.app.config(name, user_id=user))
    reviews.sync()
    thread, client = reviews.thread("small"), signed_in("viewer")
    assert gist(thread) == ("topic: green tea · job_id: J-1", "done", "score: 0.75", 0, 0)
    assert [row[0] for row in rows(thread)] == ["Start", "fetch", "rate", "close"]
    reply = client.get(thread.get_absolute_url())
    assert "⋯ notify changed nothing" in words(reply) and reply.context["tab"] == "state"
    for kind in ("growth", "dropped_input", "users"):
        assert (kind, listed(client, finding=kind)) == (kind, ["big"])
    assert listed(client, finding="stalled") == []


def test_trimmed_functional_and_exit_durability_chats_are_told_alike(reviews):
    def trim(state):
        old = [RemoveMessage(message.id) for message in state["messages"][:-1]]
        return {"messages": [*old, AIMessage("Noted")]}

    @entrypoint()
    def functional(given, *, previous=None):
        messages = [*(previous or []), HumanMessage(given["messages"][0]["content"])]
        return entrypoint.final(value=1, save=[*messages, AIMessage("Noted")])

    trimming = StateGraph(MessagesState).add_node(trim).add_edge(START, "trim").compile()
    said = "The first question", "Another"
    for name, graph in (("trimming", trimming), ("functional", functional)):
        assert gist(talk(reviews, name, *said, graph=graph)) == (said[0], "done", "“Noted”", 2, 0)
    at_exit = talk(reviews, "exit", *FLEET["told"], durability="exit")
    assert gist(at_exit) == gist(talk(reviews, "told", *FLEET["told"]))


def test_a_tool_that_raises_in_a_hand_built_graph_is_named_and_counted(reviews):
    model = agents.Script(rounds=agents.ROUNDS)
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([agents.charge]))
    builder.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_edge(START, "agent").add_conditional_edges("agent", tools_condition)
    thread, client = talk(reviews, "t", "Charge me", graph=builder.compile()), signed_in("admin")
    assert gist(thread)[2:] == ("charge failed: LookupError('booking B-1234 has no price')", 1, 1)
    assert listed(client, tool="charge", tool_error="true") == ["t"]
    assert "charge failed LookupError" in words(client.get(thread.get_absolute_url()))


def test_what_people_and_tools_say_stays_text(reviews):
    text = "<img src=x> \u202e"
    graph = agents.agent({text: [[("credit", {"account": text, "cents": 1})]]})
    reviews.app.graph(graph).invoke(agents.say(text), reviews.app.config(text, note=text))
    reviews.sync()
    for url in ("/threads/", reviews.thread(text).get_absolute_url()):
        page = signed_in("viewer").get(url).text
        assert "<img src=x" not in page and "(account &lt;img src=x&gt; \\u202e, cents 1)" in page


def columns():
    """The stored columns of each thread, and then of each checkpoint, without any empty part."""
    return [
        ({name: part for name, part in (story or {}).items() if part}, turns, errors)
        for model in (Thread, Checkpoint)
        for story, turns, errors in model.objects.order_by("pk").values_list(*COLUMNS)
    ]


@pytest.mark.slow
@on_both_archives
def test_the_checkpointer_and_an_upgrade_derive_what_a_fresh_reading_does(archive):
    with Checkpointer() as saver:
        for graph in (agents.agent(), agents.deep_agent()):
            graph.checkpointer = saver
            for name, events in FLEET.items():
                for event in events:
                    given = agents.say(event) if isinstance(event, str) else Command(resume=event)
                    with suppress(LookupError):
                        graph.invoke(given, {"configurable": {"thread_id": f"{name}{id(graph)}"}})
    saved = columns()
    assert [(turns, errors) for _, turns, errors in saved[:10]] == [
        *[(3, 0), (2, 2), (1, 1), (2, 1), (1, 0)],
        *[(3, 1), (2, 2), (1, 1), (2, 1), (1, 0)],  # only its subagent has find_hotel
    ]
    Checkpoint.objects.update(story=None, turns=None, tool_errors=None)
    Thread.objects.update(story=None, turns=0, tool_errors=0, derived_version=derived.VERSION - 1)
    assert "Hi" not in words(signed_in("viewer").get("/threads/"))
    assert derive_outdated() == 10
    assert columns() == saved


def test_stories_are_masked_before_they_are_cut_and_again_when_the_rules_change(reviews, configure):
    token, card = "sk-" + "a1B2" * 12, "CARD-4417"
    text = f"{'word ' * 25}{token} {card}"
    calls = [("find_hotel", {"city": card, "password": "hunter2-planted"})]
    graph = agents.agent({text: [calls], card: [[("credit", {"account": card, "cents": 1})]]})
    thread, client = talk(reviews, "t", text, card, graph=graph), signed_in("viewer")
    assert "sk-a1" not in stored_text() and "hunter2" not in stored_text()
    assert ("model", f"calls find_hotel(city {card}, password {MASK})") in rows(thread)

    def pages():
        api = Api("viewer").get("threads/")[1]
        return client.get("/threads/").text + client.get(thread.get_absolute_url()).text + repr(api)

    assert card in pages()
    configure(masking=MaskingConfig(patterns=[r"CARD-\d+"]))
    assert card not in pages()
    mask_threads_again()
    assert card not in stored_text() + pages()
    assert Gist(reviews.thread("t")).outcome == f"credit(account {MASK}, cents 1)"

    configure(masking=MaskingConfig(fields=["messages"]))
    mask_threads_again()
    assert "word" not in stored_text() and "find_hotel" not in stored_text()


@pytest.mark.slow
@on_both_archives
def test_an_encrypted_thread_tells_its_story_with_the_key_and_never_stores_it_in_clear(
    reviews, monkeypatch
):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "0123456789abcdef")
    reviews.app.saver.serde = EncryptedSerializer.from_pycryptodome_aes()
    thread, client = talk(reviews, "t", *FLEET["waiting"]), signed_in("viewer")
    assert gist(thread)[:3] == (
        "A hotel in Oslo",
        "waits for approval",
        "credit(account A-1, cents 900)",
    )
    assert ("find_hotel", "failed: supplier 47112 timed out") in rows(thread)
    for _ in range(2):
        assert not any(word in stored_text() for word in ("Oslo", "hotel", "supplier", "credit"))
        derive_threads(Thread.objects.all())

    monkeypatch.delenv("LANGGRAPH_AES_KEY")
    for url in ("/threads/", thread.get_absolute_url()):
        reply = client.get(url)
        assert reply.status_code == 200 and "Oslo" not in reply.text
    assert "A tool failed" in words(reply)


def test_retention_keeps_the_gist_of_what_it_keeps_and_erasure_leaves_none(reviews, configure):
    before = gist(talk(reviews, "t-1", *FLEET["told"]))
    configure(retention=FINAL_STAGE)
    apply()
    assert reviews.thread().checkpoint_count == 1 and gist(reviews.thread()) == before
    assert "Oslo" in stored_text()
    erase_thread()
    assert not tables_with("Oslo") and not tables_with("supplier")


def test_a_rollback_to_an_earlier_reply_is_how_the_thread_ends(reviews):
    first = talk(reviews, "t", "The first question").head_id
    talk(reviews, "t", "Another")
    place = {"thread_id": "t", "checkpoint_ns": "", "checkpoint_id": first}
    reviews.app.graph(AGENT).update_state({"configurable": place}, None, as_node="__copy__")
    reviews.sync()
    assert gist(reviews.thread("t"))[1:4] == ("done", "“You said: The first question”", 2)


def test_a_page_asks_nothing_of_tables_that_are_empty_for_its_thread(
    reviews, django_assert_max_num_queries
):
    client = signed_in("viewer")
    for name, most in (("fine", 18), ("told", 23)):
        address = talk(reviews, name, *FLEET[name]).get_absolute_url()
        client.get(address)
        with django_assert_max_num_queries(most) as queries:
            assert client.get(address).status_code == 200
        asked = [query["sql"] for query in queries if "EXISTS (SELECT 1 FROM" not in query["sql"]]
        for table in ("run", "note", "operationapproval"):
            assert not any(f'FROM "timetravel_{table}"' in statement for statement in asked)


def test_no_row_names_the_bookkeeping_of_the_review_middleware(reviews):
    thread = talk(reviews, "edited", "My kettle is dented", EDIT)
    steps = Steps(thread)
    assert any(EDITED_CALLS in step.summary.get("changed", ()) for step in steps.values())
    shown = Timeline(thread, steps, thread.head, everything=True).rows
    assert not any(EDITED_CALLS in row.changed for row in shown)


def test_the_apis_list_takes_no_query_for_each_thread_or_source(reviews, django_assert_num_queries):
    reviews.pause("approval")
    token = create_token(actor=SHELL, name="script", role="viewer")
    client = Client(headers={"Authorization": f"Bearer {token}"})
    client.get("/api/v1/threads/")  # which notes the token's first use
    with django_assert_num_queries(4):
        assert client.get("/api/v1/threads/").json()["results"][0]["lossless"]
