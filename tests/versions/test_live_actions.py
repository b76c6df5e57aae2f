"""Each live action, on each version."""

import pytest

from tests.experiments.support import ENGINEER
from tests.versions.harness import GRAPHS, ApplicationError, on
from timetravel.experiments.actions import start_experiment
from timetravel.models.experiments import Experiment
from timetravel.runner.protocol.forks import Fork
from timetravel.runs.live_actions.definitions import ActionRequest

ORDER = {"amount": 250}


def before(old, node):
    steps = old.thread().checkpoint_set.filter(ns="").order_by("checkpoint_id")
    return next(step.checkpoint_id for step in steps if node in step.summary.get("next", ()))


def test_a_failed_thread_is_edited_and_retried(old):
    (old.app.folder / "fail").touch()
    with pytest.raises(ApplicationError, match="the bank is down"):
        old.start(f"{GRAPHS}:plain", ORDER)
    (old.app.folder / "fail").unlink()
    old.act(ActionRequest("edit", edits={"amount": 5}))
    assert (old.app.read()["next"], old.app.payments()) == (["pay"], [])
    old.act(ActionRequest("retry"))
    assert old.app.result() == ({"amount": 5, "log": ["check", "pay 5", "close"]}, ["pay 5"])


def test_a_thread_is_rolled_back_and_continued_and_then_adopts_an_experiment(old):
    old.start(f"{GRAPHS}:plain", ORDER)
    old.act(ActionRequest("rollback", before(old, "close"), edits={"log": ["fixed"]}))
    assert (old.app.read()["values"]["log"], old.app.read()["next"]) == (["fixed"], ["close"])
    old.act(ActionRequest("continue"))
    assert old.app.result() == ({"amount": 250, "log": ["fixed", "close"]}, ["pay 250"])

    started = start_experiment(
        actor=ENGINEER,
        thread=old.thread(),
        checkpoint_id=before(old, "close"),
        name="what if",
        fork=Fork(edits={"log": ["tried"]}),
    )
    old.drain()
    old.act(ActionRequest("adopt", experiment=Experiment.objects.get(pk=started.pk)))
    assert old.app.result() == ({"amount": 250, "log": ["tried", "close"]}, ["pay 250"])
    again = old.app.call("run", {"amount": 7})
    assert again["log"] == ["tried", "close", "check", "pay 7", "close"]


@on("1.2", "newest")
def test_a_delta_channel_keeps_each_write_once(old):
    old.pause(f"{GRAPHS}:journal", {**ORDER, "log": ["in"]})
    old.succeed(answer="yes", edits={"amount": 5})
    assert sorted(old.app.result()[0]["log"]) == ["in", "open", "pay yes 5", "reserve 250"]
    old.act(ActionRequest("rollback", before(old, "pay"), edits={"log": ["fixed"]}))
    old.app.call("run", None)
    old.app.answer("no")
    assert sorted(old.app.result()[0]["log"]) == ["fixed", "pay no 250", "reserve 250"]
