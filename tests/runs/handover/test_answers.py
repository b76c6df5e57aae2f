"""An application that carries out its own decisions makes the executor's checks on the answer."""

import copy

import pytest

from tests.reviews import agents, shapes
from tests.support.apps import on_both_stores
from timetravel.client import NotApplied
from timetravel.models import Run


def start(owner, graph, value):
    bound = copy.copy(graph)
    bound.checkpointer = owner.saver
    bound.invoke(value, owner.app.config("t-1"))
    return bound


def carry_out(owner, graph, answer):
    run, event = owner.decide(owner.waiting()[0], answer=answer)
    owner.client.resume(event, graph, owner.app.config("t-1"))
    return Run.objects.get(pk=run.pk)


def test_arguments_that_its_tool_would_refuse_leave_the_review_open(owner):
    args = {"account": "A-1", "cents": 900}
    mail = ("mail", {"to": ["a"], "text": "Paid"})
    graph = start(owner, agents.batched, shapes.asking(("credit", args), mail))
    edit = {"type": "edit", "edited_action": {"name": "credit", "args": args | {"cents": 2.5}}}
    with pytest.raises(NotApplied, match="do not fit the tool credit: at cents"):
        carry_out(owner, graph, {"decisions": [edit]})
    assert (owner.waiting()[0].status, owner.app.payments()) == ("open", [])


@on_both_stores
def test_a_nul_is_refused_if_the_mirrored_saver_cannot_hold_it(owner):
    owner.pause("form")
    if owner.app.is_postgres:
        with pytest.raises(NotApplied, match="NUL character"):
            carry_out(owner, owner.graph("form"), "a\0b")
    answer = "ab" if owner.app.is_postgres else "a\0b"
    assert carry_out(owner, owner.graph("form"), answer).status == "succeeded"


@pytest.mark.slow
def test_a_tool_nodes_calls_each_get_their_own_answer(owner):
    graph = start(owner, shapes.trips, {"messages": []})
    for _ in range(2):
        assert carry_out(owner, graph, owner.waiting()[0].title).status == "succeeded"
    replies = graph.get_state(owner.app.config("t-1")).values["messages"][-2:]
    assert [reply.text for reply in replies] == ["Book Oslo?", "Book Rome?"]
