"""Each kind of pause, edited and resumed: the paused node runs once, and nothing else repeats."""

import operator
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from tests.corpus import graphs as corpus
from tests.experiments.agents import Obedient
from tests.experiments.graphs import refund
from tests.runner.harness import RUN_ID, Thread, runs, wire
from tests.runner.payments import (
    TEN,
    Payment,
    approval,
    around,
    ask,
    ask_twice,
    gated,
    mark,
    pay,
    side_by_side,
)
from timetravel.formats.channels import CLAIM, CLAIM_TAG
from timetravel.runner.values import shown

FIVE = {"amount": 5}


@pytest.mark.parametrize("stop", [{"interrupt_before": ["pay"]}, {"interrupt_after": ["draft"]}])
def test_a_breakpoint_continues_with_the_edit(store, stop):
    thread = Thread(store, gated(**stop)).invoke(TEN)
    thread.decide(edits=FIVE)
    assert thread.values == {"amount": 5, "log": ["draft", "paid 5"]}
    assert runs == {"draft": 1, "pay": 1}


@pytest.mark.parametrize("answer", ["yes", None, False, {}])
def test_any_answer_is_delivered_as_it_is(store, answer):
    thread = Thread(store, approval()).invoke(TEN)
    thread.decide(answer=answer)
    assert thread.values["log"] == ["draft", f"{answer} 10", "paid 10"]
    assert runs == {"draft": 1, "ask": 2, "pay": 1}


def test_an_edit_sets_a_reducer_field_and_rewrites_no_row(store):
    thread = Thread(store, approval()).invoke(TEN)
    checkpoints, writes = thread.rows()
    outcome = thread.decide(answer="yes", edits={"log": ["fixed"], **FIVE})
    assert outcome.rehearsal.edited == {"log": ["fixed"], "amount": 5}
    assert thread.values["log"] == ["fixed", "yes 5", "paid 5"]
    assert all(row in thread.rows()[0] for row in checkpoints)
    assert set(writes) <= set(thread.rows()[1])


def test_a_saved_edit_runs_nothing_and_its_application_can_still_answer(store):
    thread = Thread(store, approval()).invoke(TEN, metadata={"order": "A1", "run_id": "r1"})
    before = thread.job().at
    thread.decide(action="save", edits=FIVE)
    state, after = thread.state, thread.job().at
    assert runs == {"draft": 1, "ask": 1}
    tagged = {"order": "A1", "timetravel_run": RUN_ID}
    assert state.metadata.pop(CLAIM_TAG)
    assert state.metadata == {"source": "update", "step": 2, "parents": {}, **tagged}
    assert (after.task_path, after.digest) == (before.task_path, before.digest)
    carried = [w for w in thread.rows()[1] if w.checkpoint_id == after.checkpoint_id]
    paths = {w.task_path for w in carried if w.channel != CLAIM}
    assert paths == {"~__pregel_pull, ask"}
    thread.invoke(Command(resume={state.interrupts[0].id: "yes"}))
    assert thread.values["log"] == ["draft", "yes 5", "paid 5"]


def test_an_edit_keeps_the_route_that_a_command_chose(store):
    nodes = {"route": lambda state: Command(goto="pay"), "pay": pay}
    graph = wire(Payment, nodes, (START, "route")).compile(interrupt_before=["pay"])
    thread = Thread(store, graph).invoke(TEN)
    outcome = thread.decide(edits=FIVE)
    assert "does not redo routing" in outcome.rehearsal.notes[0]
    assert thread.values["log"] == ["paid 5"]
    assert runs == {"route": 1, "pay": 1}


def fan_out(worker, **options):
    builder = wire(Payment, {"plan": mark("plan"), "work": worker}, (START, "plan"))
    builder.add_conditional_edges("plan", lambda _: [Send("work", {"amount": n}) for n in (1, 2)])
    return builder.compile(**options)


def test_workers_see_an_edit_to_their_own_argument_only(store):
    thread = Thread(store, fan_out(pay, interrupt_before=["work"])).invoke(TEN)
    outcome = thread.decide(edits=FIVE, argument_edits={"amount": 9})
    assert outcome.rehearsal.edited == {"amount": 5, "argument.amount": 9}
    assert thread.values == {"amount": 5, "log": ["plan", "paid 9", "paid 2"]}
    assert runs == {"plan": 1, "work": 2}


def test_a_worker_that_asks_is_answered_without_repeating_the_other(store):
    thread = Thread(store, fan_out(lambda s: (ask if s["amount"] == 2 else pay)(s))).invoke(TEN)
    assert thread.refusal(argument_edits={"amonut": 9}).field == "argument_edits.amonut"
    thread.decide(answer="yes", argument_edits={"amount": 2})
    assert thread.values["log"] == ["plan", "paid 1", "yes 2"]
    assert runs == {"plan": 1, "work": 3}


def test_a_finished_sibling_is_kept_and_the_key_that_it_wrote_is_refused(store):
    graph = side_by_side(ask=ask, reserve=lambda state: {"note": "held", "log": ["reserve"]})
    thread = Thread(store, graph).invoke(TEN)
    refusal = thread.refusal(answer="yes", edits={"note": "mine"})
    assert (refusal.field, "reserve has already written" in refusal.error) == ("edits.note", True)
    thread.decide(answer="yes", edits=FIVE)
    assert thread.values == {"amount": 5, "note": "held", "log": ["yes 5", "reserve", "paid 5"]}
    assert runs == {"ask": 2, "reserve": 1, "pay": 1}


def test_parallel_questions_are_answered_one_at_a_time(store):
    thread = Thread(store, side_by_side(legal=ask, money=ask)).invoke(TEN)
    outcome = thread.decide("legal", answer="ok", edits=FIVE)
    assert any("money is unanswered" in note for note in outcome.rehearsal.notes)
    thread.decide("money", answer="fine", edits={"amount": 4})
    assert thread.values["log"] == ["ok 5", "fine 4", "paid 4"]
    assert runs == {"legal": 2, "money": 3, "pay": 1}


def test_the_same_key_is_edited_at_each_of_two_questions(store):
    thread = Thread(store, approval(ask_twice)).invoke(TEN)
    thread.decide(answer="a", edits=FIVE)
    thread.decide(answer="b", edits={"amount": 4})
    assert thread.values["log"] == ["draft", "a b 4", "paid 4"]
    assert runs == {"draft": 1, "ask": 3, "pay": 1}


SUBGRAPHS = {
    "plain": lambda: approval(ask_twice),
    "own history": lambda: approval(ask_twice, checkpointer=True),
    "nested": lambda: wire(Payment, {"deeper": approval(ask_twice)}).compile(),
}


@pytest.mark.parametrize("kind", SUBGRAPHS)
def test_edits_in_a_subgraph_flow_out_and_its_parents_fields_are_refused(store, kind):
    thread = Thread(store, around(SUBGRAPHS[kind]())).invoke(TEN)
    assert "enclosing graph" in thread.refusal(answer="a", edits={"owner": "bob"}).error
    thread.decide(answer="a", edits=FIVE)
    thread.decide(answer="b", edits={"amount": 4})
    assert thread.values == {"amount": 4, "owner": "ada", "paid": 4}
    assert runs == {"open": 1, "draft": 1, "ask": 3, "pay": 1, "close": 1}


def test_after_a_save_in_a_subgraph_the_root_shows_an_id_that_works(store):
    thread = Thread(store, around(approval())).invoke(TEN)
    thread.decide(action="save", edits=FIVE)
    thread.invoke(Command(resume={thread.state.interrupts[0].id: "yes"}))
    assert thread.values["paid"] == 5
    assert runs["draft"] == 1


def test_a_breakpoint_in_a_subgraph_continues_with_the_edit(store):
    thread = Thread(store, around(gated())).invoke(TEN)
    thread.decide(edits=FIVE)
    assert thread.values["paid"] == 5
    assert runs == {"open": 1, "draft": 1, "pay": 1, "close": 1}


def test_a_hidden_subgraph_takes_answers_but_no_edits(store):
    hidden = {"graph": approval()}
    thread = Thread(store, around(lambda state: hidden["graph"].invoke(state))).invoke(TEN)
    assert "cannot be found" in thread.refusal(answer="yes", edits=FIVE).error
    thread.decide(answer="yes")
    assert thread.values["paid"] == 10
    assert (runs["draft"], runs["pay"]) == (1, 1)


@pytest.mark.parametrize("from_sync_node", [False, True])
def test_a_subgraph_that_keeps_no_state_runs_to_its_end(store, from_sync_node):
    stateless = gated(checkpointer=False)
    node = (lambda state: stateless.invoke(state)) if from_sync_node else stateless
    thread = Thread(store, wire(Payment, {"ask": ask, "inner": node}).compile()).invoke(TEN)
    thread.decide(answer="yes", edits=FIVE)
    assert (thread.values["log"][-1], runs["draft"], runs["pay"]) == ("paid 5", 1, 1)


def test_a_question_from_a_subgraph_that_keeps_no_state_is_refused(store):
    stateless = approval(checkpointer=False)
    thread = Thread(store, around(stateless)).invoke(TEN)
    assert "no answer can be addressed" in thread.refusal(answer="yes").error
    thread = Thread(store, around(lambda state: stateless.invoke(state))).invoke(TEN)
    assert "keeps no state" in thread.refusal(answer="yes", edits=FIVE).error


def test_an_answer_that_nothing_consumed_is_not_a_success(store):
    stateless = approval(checkpointer=False)
    thread = Thread(store, around(lambda state: stateless.invoke(state))).invoke(TEN)
    outcome = thread.run(thread.job(answer="yes"))
    assert (outcome.status, "not consumed" in outcome.error, runs["pay"]) == ("failed", True, 0)


def test_an_edit_that_would_restart_a_paused_sibling_subgraph_is_refused(store):
    thread = Thread(store, side_by_side(legal=ask, inner=approval())).invoke(TEN)
    assert "would start again" in thread.refusal(node="legal", answer="ok", edits=FIVE).error


class Order(BaseModel):
    amount: int = Field(gt=0)
    tags: Annotated[list[str] | None, operator.add] = None


def test_pydantic_state_takes_only_valid_edits_to_known_fields(store):
    graph = wire(Order, {"ask": lambda state: {"amount": state.amount * interrupt("times?")}})
    thread = Thread(store, graph.compile()).invoke(TEN)
    for name, value in [("amount", -1), ("amount", "many"), ("amount", 1.5), ("amonut", 5)]:
        assert thread.refusal(answer=2, edits={name: value}).field == f"edits.{name}"
    thread.decide(answer=2, edits={"tags": ["checked"], **FIVE})
    assert thread.values == {"amount": 10, "tags": ["checked"]}


def test_messages_are_patched_deleted_and_added_by_id(store):
    graph = wire(MessagesState, {"reply": lambda state: {"messages": [AIMessage("ok", id="r")]}})
    said = [HumanMessage("one", id="1"), AIMessage("two", id="2"), HumanMessage("three", id="3")]
    thread = Thread(store, graph.compile(interrupt_before=["reply"])).invoke({"messages": said})
    _, two, three = shown(said)
    edit = [{**two, "content": "2"}, three, {"role": "user", "content": "four"}]
    thread.decide(edits={"messages": edit})
    messages = thread.values["messages"]
    assert messages[:2] == [AIMessage("2", id="2"), said[2]]
    assert [(type(m), m.content) for m in messages[2:]] == [
        (HumanMessage, "four"),
        (AIMessage, "ok"),
    ]


class Journal(TypedDict, total=False):
    amount: int
    log: Annotated[list[str], DeltaChannel(corpus.extend)]


def test_a_delta_channel_is_set_to_the_edit(store):
    graph = wire(Journal, {"draft": mark("draft"), "ask": ask, "pay": pay}).compile()
    thread = Thread(store, graph).invoke({**TEN, "log": ["input"]})
    thread.decide(action="save", edits=FIVE)
    assert thread.values["log"] == ["input", "draft"]
    thread.decide(answer="yes", edits={"log": ["fixed"]})
    assert thread.values["log"] == ["fixed", "yes 5", "paid 5"]


def test_a_siblings_write_to_a_delta_channel_applies_once(store):
    graph = side_by_side(Journal, ask=ask, reserve=mark("reserve"))
    thread = Thread(store, graph).invoke({**TEN, "log": ["input"]})
    thread.decide(action="save", edits={"amount": 6})
    thread.decide(answer="yes", edits=FIVE)
    assert thread.values["log"] == ["input", "yes 5", "reserve", "paid 5"]
    assert runs["reserve"] == 1


def test_an_edit_without_the_history_of_a_delta_channel_is_refused(store):
    graph = wire(Journal, {"draft": mark("draft"), "ask": ask}).compile()
    thread = Thread(store, graph).invoke(TEN)
    job = thread.job(answer="yes", edits=FIVE)
    assert "are missing" in thread.refusal(job, checkpoints=job.checkpoints[-1:]).error


def cheaper_refund(thread):
    messages = shown(thread.values["messages"])
    messages[-1]["tool_calls"][1]["args"]["cents"] = 5
    return {"messages": messages}


def tool_results(thread):
    return [message.content for message in thread.values["messages"] if message.type == "tool"]


REQUEST = {"messages": [HumanMessage("Refund A-17", id="1")]}
APPROVE = {"type": "approve"}


def test_a_batch_of_tool_calls_runs_with_the_edited_arguments(store):
    thread = Thread(store, corpus.hitl_agent).invoke(REQUEST)
    thread.decide(answer={"decisions": [APPROVE, APPROVE]}, edits=cheaper_refund(thread))
    assert tool_results(thread) == ["sent to ada@example.com", "refunded 5 on A-17"]


def test_a_tool_call_that_is_approved_alone_cannot_be_edited_through_messages(store):
    thread = Thread(store, corpus.hitl_per_call).invoke(REQUEST)
    assert (
        "original arguments" in thread.refusal(answer=APPROVE, edits=cheaper_refund(thread)).error
    )
    thread.decide(answer=APPROVE)
    thread.decide(answer=APPROVE)
    assert tool_results(thread) == ["sent to ada@example.com", "refunded 950 on A-17"]


@task
def quote(amount):
    runs["quote"] += 1
    return amount * 2


@task
def confirm(amount):
    return interrupt(amount)


@entrypoint()
def workflow(amount):
    price = quote(amount).result()
    return [price, confirm(price).result(), interrupt("sure?")]


def test_a_functional_workflow_takes_answers_but_no_edits(store):
    thread = Thread(store, workflow).invoke(10)
    assert "functional API" in thread.refusal(answer="yes", edits=FIVE).error
    thread.decide(answer="yes")
    thread.decide(answer="sure")
    assert (thread.values, runs) == ([20, "yes", "sure"], {"quote": 1})


def test_a_node_with_finished_task_calls_takes_answers_but_no_edits(store):
    graph = approval(lambda state: ask({"amount": quote(state["amount"]).result()}))
    thread = Thread(store, graph).invoke(TEN)
    assert "@task calls" in thread.refusal(answer="yes", edits=FIVE).error
    thread.decide(answer="yes")
    assert (thread.values["log"], runs["quote"]) == (["draft", "yes 20", "paid 10"], 1)


def test_an_input_checkpoint_continues_but_takes_no_edits(store):
    thread = Thread(store, wire(Payment, {"pay": pay}).compile())
    thread.invoke(TEN, interrupt_before=[START])
    assert "input has not been applied" in thread.refusal(edits=FIVE).error
    thread.decide()
    assert thread.values["log"] == ["paid 10"]


def test_a_head_with_an_earlier_update_takes_answers_but_no_edits(store):
    thread = Thread(store, approval(ask_twice)).invoke(TEN)
    thread.invoke(Command(resume="a", update={"amount": 8}))
    assert "earlier update" in thread.refusal(answer="b", edits=FIVE).error
    thread.decide(answer="b")
    assert thread.values["log"] == ["draft", "a b 8", "paid 8"]


def test_the_keys_of_a_plain_dict_state_are_edited_like_fields(store):
    builder = StateGraph(dict).add_node("pay", lambda state: {**state, "paid": state["amount"]})
    graph = builder.add_edge(START, "pay").compile(interrupt_before=["pay"])
    thread = Thread(store, graph).invoke({"amount": 10, "rates": {1: 0.5}})
    outcome = thread.decide(edits={"approved": True, **FIVE})
    assert "has no approved yet" in outcome.rehearsal.notes[-1]
    assert thread.values == {"amount": 5, "rates": {1: 0.5}, "approved": True, "paid": 5}


def test_rejecting_before_an_agents_tools_leaves_no_call_without_a_reply(store):
    agent = create_agent(Obedient(), [refund], interrupt_before=["tools"])
    thread = Thread(store, agent).invoke({"messages": [("user", "refund")]})
    thread.decide(action="reject")
    *_, request, reply = thread.values["messages"]
    assert (reply.tool_call_id, reply.status) == (request.tool_calls[0]["id"], "error")
    assert (reply.text.startswith("A person rejected"), thread.state.next) == (True, ())
