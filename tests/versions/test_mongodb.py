"""MongoDB, with the version of its saver that goes with each older LangGraph."""

from tests.versions.harness import on
from timetravel.conf import GraphConfig

GRAPHS = "tests.versions.graphs"


@on("0.6-mongodb", "1.0-mongodb")
def test_a_thread_is_read_edited_and_resumed_and_its_application_carries_on(old):
    review = old.pause(f"{GRAPHS}:nested", {"amount": 250})
    steps = old.thread().checkpoint_set.filter(ns="").order_by("checkpoint_id")
    assert ([step.step for step in steps], review.node) == ([-1, 0, 1], "pay")

    run = old.carry_out(review, answer=True, edits={"amount": 5})
    assert (run.status, run.error) == ("succeeded", "")
    assert old.app.payments() == ["open 250", "pay True 5", "receipt 5", "close 5"]
    assert steps.last().summary["run"] == run.pk
    assert old.app.call("history")[0]["next"] == []

    old.app.start(f"{GRAPHS}:nested", {"amount": 7})
    old.app.answer(False)
    assert old.app.payments()[4:] == ["open 7", "pay False 7", "receipt 7", "close 7"]


@on("1.2-mongodb")
def test_a_saver_that_drops_the_config_needs_an_engineers_word(old, configure):
    review = old.pause(f"{GRAPHS}:order", {"amount": 250})
    run = old.carry_out(review, answer=True)
    assert (run.status, review.status) == ("refused", "open")
    assert 'set context_defaults = ["configurable"]' in run.error

    configure(graphs={"order": GraphConfig(context_defaults=["configurable"])})
    assert old.carry_out(review, answer=True, edits={"amount": 5}).status == "succeeded"
    assert old.app.answer(False)["log"] == ["pay True 5", "ship False 5"]
