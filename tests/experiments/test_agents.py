"""A recorded reply stands in for a tool only where the tool would be asked the same."""

import pytest
from langgraph.types import Command

from tests.experiments.support import values
from timetravel.experiments.comparison import Comparison, choose_branches
from timetravel.experiments.queries import blocked_calls_of
from timetravel.management.arguments import changes_between

EDIT = {"type": "edit", "edited_action": {"name": "refund", "args": {"amount": 3}}}


def ask(text):
    return {"messages": [("user", text)], "due": 50}


def answer_of(experiment):
    return values(experiment)["messages"][-1]["content"]


@pytest.mark.slow
@pytest.mark.parametrize(("tool", "other_field"), [("by_runtime", "held"), ("by_field", "done")])
def test_the_state_that_a_tool_reads_counts_among_its_arguments(experiments, tool, other_field):
    experiments.record("cashier", ask(tool))
    assert answer_of(experiments.fork("model", nth=0)) == "sent 50"
    assert experiments.fork("model", nth=0, edits={"note": "x"}).status == other_field
    held = experiments.fork("model", nth=0, edits={"due": 60})
    (call,) = blocked_calls_of(held)
    assert (call.recorded["due"], call.arguments["due"], experiments.app.payments()) == (50, 60, [])
    assert (answer_of(experiments.choose(held, "run")), experiments.app.payments()) == (
        "sent 60",
        ["paid 60"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "decision"), [("batched", EDIT), ("per_call", EDIT), ("per_call", {"type": "reject"})]
)
def test_a_call_that_a_reviewer_overruled_is_not_taken_for_the_models(experiments, mode, decision):
    def decided(one):
        return {"decisions": [one]} if mode == "batched" else one

    thread = experiments.record(mode, ask("refund"), Command(resume=decided(decision)))
    approved = experiments.answer(experiments.fork("model", nth=0), decided({"type": "approve"}))
    assert [call.arguments for call in blocked_calls_of(approved)] == [{"amount": 10}]
    if decision is EDIT:
        again = experiments.answer(experiments.fork("model", nth=0), decided(EDIT))
        assert answer_of(again).count("Tool response:\nsent 3") == 1
        assert Comparison(choose_branches(thread, [], [again], True)).differing == []
    assert experiments.app.payments() == []


def test_a_faithful_replay_is_alike_though_its_ids_are_new(experiments):
    thread, replay = experiments.record("cashier", ask("refund")), experiments.fork("model", nth=0)
    comparison = Comparison(choose_branches(thread, [], [replay], True))
    assert (comparison.outcomes, comparison.differing) == (1, [])
    ends = [(one, one.head) for one in (thread, replay.thread)]
    assert changes_between(*ends) == []
