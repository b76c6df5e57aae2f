"""An experiment's result becomes the live head, without running again."""

import pytest

from tests.experiments.support import ENGINEER
from tests.runs.live_actions.conftest import TRANSFER
from tests.runs.live_actions.test_routes import link
from tests.support.apps import on_both_stores
from tests.support.reviews import signed_in
from timetravel.conf import ExperimentsConfig
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.actions import (
    continue_experiment,
    delete_experiment,
    start_experiment,
)
from timetravel.experiments.comparison import Comparison, choose_branches
from timetravel.experiments.queries import blocked_calls_of, questions_of
from timetravel.models.experiments import Experiment
from timetravel.runner.protocol.forks import BlockedCallChoice, Fork
from timetravel.runs.live_actions.definitions import ActionRequest
from timetravel.runs.live_actions.preview import ActionPreview


def fork(live, node, thread=None, **changes):
    thread, at = thread or live.thread, live.before(node)
    started = start_experiment(
        actor=ENGINEER, thread=thread, checkpoint_id=at, name="what if", fork=Fork(**changes)
    )
    live.reviews.drain()
    return Experiment.objects.get(pk=started.pk)


def roll_back(live):
    live.do("rollback", live.before("two"))


@on_both_stores
@pytest.mark.slow
def test_the_result_is_one_new_checkpoint_that_the_application_carries_on_from(live):
    live.start("journal", {"log": ["in"], "note": "wrong"})
    experiment = fork(live, "two", edits={"log": ["fixed"], "note": "right"})
    before, ran = live.stored(), live.ran
    run = live.do("adopt", experiment=experiment)
    adopted = {"log": ["fixed", "two", "three"], "note": "right"}
    assert (live.state.values, live.archived(), live.state.next) == (adopted, adopted, ())
    assert (live.ran, live.state.metadata["order_id"]) == (ran, "ORD-7")
    assert len(live.stored()) == len(before) + 1
    assert before.items() < live.stored().items()
    delete_experiment(actor=ENGINEER, experiment=experiment)
    assert "what if (since deleted)" in signed_in("viewer").get(f"/operations/{run.pk}/").text
    live.invoke({"log": ["more"]})
    assert live.state.values["log"] == [*adopted["log"], "more", "one", "two", "three"]


def test_a_fork_of_a_fork_replaces_a_failed_head(live):
    live.start("payout", fail=True)
    first = fork(live, "check", stop_before=["send"])
    with pytest.raises(Conflict, match="has not finished"):
        live.ask("adopt", experiment=first)
    live.do("adopt", experiment=fork(live, "check", first.thread, edits={"risk_score": 0.9}))
    assert (live.thread.status, live.state.values["outcome"]) == ("done", "held")
    assert live.app.payments() == []


def test_it_is_refused_once_the_live_thread_has_moved(live):
    live.start("payout")
    experiment = fork(live, "tell", edits={"note": "mine"})
    queued = live.ask("adopt", experiment=experiment)
    live.graph.invoke(TRANSFER, live.app.config("t-1"))
    assert live.finish(queued).status == "refused"
    with pytest.raises(Conflict, match="has moved since the experiment began"):
        live.ask("adopt", experiment=experiment)
    assert "note" not in live.state.values
    other = live.invoke(TRANSFER, thread_id="t-2")
    with pytest.raises(Invalid, match="another thread"):
        ActionPreview(other, ActionRequest("adopt", experiment=experiment)).require_possible()


def test_an_answer_given_in_an_experiment_does_not_stand_in_for_the_review(live):
    live.start("approval")
    experiment = fork(live, "confirm")
    answers = dict.fromkeys(questions_of(experiment), False)
    continue_experiment(actor=ENGINEER, experiment=experiment, answers=answers)
    live.reviews.drain()
    with pytest.raises(Conflict, match="waits for a review"):
        live.ask("adopt", experiment=Experiment.objects.get())
    assert len(live.reviews.waiting()) == 1


@pytest.mark.slow
def test_the_page_warns_of_an_effect_that_the_experiment_only_pretended(live, configure):
    configure(experiments=ExperimentsConfig(guarded_nodes=["send"]))
    live.start("payout")
    experiment = fork(live, "send", edits={"amount": "1"}, reuse_recorded=True)
    client = signed_in("operator")
    address = link(client.get(experiment.get_absolute_url()), "Adopt as the live head")
    assert "send did not really run" in client.get(address).text
    assert len(live.app.payments()) == 1


@pytest.mark.slow
def test_the_original_stays_what_happened_after_an_adoption_and_a_rollback(live):
    live.start("journal", {"log": ["in"], "note": "wrong"})
    experiment = fork(live, "two", edits={"note": "right"})
    for action in (lambda: live.do("adopt", experiment=experiment), lambda: roll_back(live)):
        action()
        comparison = Comparison(choose_branches(live.thread, [], [experiment], True))
        original = comparison.columns[0]
        assert (comparison.differing, original.path) == (["note"], ["two", "three"])
        assert original.branch.name.startswith("The original")


@pytest.mark.slow
def test_continuing_warns_of_what_an_experiment_really_ran(live, configure):
    configure(experiments=ExperimentsConfig(guarded_nodes=["two"]))
    live.start("journal", {"log": ["in"], "note": "wrong"})
    held = fork(live, "two", edits={"note": "right"})
    choices = {call.key: BlockedCallChoice("run") for call in blocked_calls_of(held)}
    continue_experiment(actor=ENGINEER, experiment=held, choices=choices)
    live.reviews.drain()
    roll_back(live)
    (warning,) = ActionPreview(live.thread, ActionRequest("continue")).warnings
    assert warning.startswith("two ran for real in an experiment")


@pytest.mark.slow
def test_adopted_values_and_a_rollback_are_named_for_what_they_are(live):
    def names():
        return [branch.name for branch in choose_branches(live.thread, [], [], True)]

    live.start("journal", {"log": ["in"], "note": "wrong"})
    live.do("adopt", experiment=fork(live, "two", edits={"note": "right"}))
    assert names()[0] == "Adopted from what if"
    roll_back(live)
    assert names()[:2] == ["Rolled back to step 1", "Adopted from what if"]
    live.invoke({"log": ["more"]})
    assert names()[:2] == ["Rolled back to step 1", "Adopted from what if"]


def test_an_adopted_experiment_says_so_and_not_that_it_is_out_of_date(live):
    live.start("journal", {"log": ["in"], "note": "wrong"})
    experiment = fork(live, "two", edits={"note": "right"})
    live.do("adopt", experiment=experiment)
    page = signed_in("admin").get(experiment.get_absolute_url()).text
    assert "has adopted this experiment already" in page and "Fork it again" not in page
