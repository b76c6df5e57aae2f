"""Decisions in the application's interpreter, on each version of LangGraph."""

import pytest

from tests.support.reviews import signed_in
from tests.versions.harness import GRAPHS, ApplicationError, on
from timetravel.errors import Conflict, Unconfirmed
from timetravel.runner.protocol.messages import Permit
from timetravel.runs.live_actions.definitions import ActionRequest

ORDER = {"amount": 250}
WITH_ONE_ID = ("0.6", "1.0", "1.1", "1.2")  # for all of a task's questions


@pytest.mark.parametrize(
    ("graph", "answers"),
    [
        ("gated", [None, None]),
        ("nested", ["yes"]),
        ("form", ["ACME", "today"]),
        ("nested_form", ["ACME", "today"]),
        ("workflow", ["ACME", "today"]),
    ],
)
def test_decisions_give_what_the_applications_own_answers_would(old, graph, answers):
    expected = old.app.plainly(f"{GRAPHS}:{graph}", ORDER, *answers)
    old.pause(f"{GRAPHS}:{graph}", ORDER)
    for answer in answers:
        old.succeed(**{} if answer is None else {"answer": answer})
    assert (old.app.result(), old.thread().status) == (expected, "done")


def test_an_edit_keeps_a_goto_and_a_finished_sibling_and_is_made_once(old):
    review = old.pause(f"{GRAPHS}:routed", ORDER)
    run = old.decide(review, answer="yes", edits={"amount": 5})
    with pytest.raises(Conflict):
        old.decide(review, answer="yes")
    old.drain()
    run.refresh_from_db()
    assert run.status == "succeeded", run.traceback
    log = ["routed", "pay yes 5", "reserve 250", "receipt 5"]
    paid = ["reserve 250", "pay yes 5", "receipt 5"]
    assert old.app.result() == ({"amount": 5, "log": log}, paid)


def test_a_saved_edit_bypasses_the_reducer_and_the_application_answers_by_id(old):
    review = old.pause(f"{GRAPHS}:form", {**ORDER, "log": ["wrong"]})
    old.succeed(review, answer="ACME")
    old.succeed(action="save", edits={"amount": 5, "log": ["right"]})
    (waiting,) = old.app.read()["ids"]
    old.app.answer({waiting: "today"})
    assert old.app.result()[0] == {"amount": 5, "log": ["right", "pay ACME today 5"]}


@pytest.mark.parametrize("edits", [{}, {"amount": 5}])
def test_a_finished_sibling_inside_a_subgraph_is_not_run_again(old, edits):
    old.pause(f"{GRAPHS}:nested_siblings", ORDER)
    old.succeed(answer="yes", edits=edits)
    assert old.app.result()[1] == ["reserve 250", f"pay yes {(ORDER | edits)['amount']}"]


def test_a_node_that_returns_nothing_is_not_run_again_for_its_sibling(old):
    old.succeed(old.pause(f"{GRAPHS}:silent", ORDER), answer="yes")
    assert [review.node for review in old.waiting()] == ["ship"]
    old.app.answer({old.app.read()["ids"][0]: "now"})
    assert old.app.result()[1] == ["pay yes", "ship now 250"]


@on("0.6-postgres", "1.2")
@pytest.mark.parametrize("graph", ["silent", "nested_silent"])
def test_one_that_the_application_answered_runs_again_only_once_that_is_confirmed(old, graph):
    old.pause(f"{GRAPHS}:{graph}", ORDER)
    pay, ship = old.waiting()
    early = old.decide(ship, answer="now")
    old.app.answer({pay.interrupt.id: "yes"})
    old.sync()
    old.drain()
    early.refresh_from_db()
    assert (early.status, "has answered pay" in early.error) == ("refused", True)

    left_over, ship = old.waiting()
    for review in (left_over, ship):
        with pytest.raises(Unconfirmed, match="pay was already started"):
            old.decide(review, answer="now")
    page = signed_in("reviewer").get(ship.get_absolute_url()).text
    assert "was answered by the application, and may have finished" in page
    assert old.app.payments() == ["pay yes"]

    run = old.carry_out(ship, answer="now", confirm_repeat=True)
    assert (run.status, old.thread().status) == ("succeeded", "done")
    assert sorted(old.app.payments()) == ["pay yes", "pay yes", "ship now 250"]


@on("newest")
def test_a_version_that_records_its_end_needs_no_confirmation(old):
    pay = old.pause(f"{GRAPHS}:silent", ORDER)
    old.app.answer({pay.interrupt.id: "yes"})
    old.sync()
    old.succeed(answer="now")
    assert old.app.result()[1] == ["pay yes", "ship now 250"]


@on("0.6", "1.2")
def test_nor_does_a_second_question_that_a_run_from_here_has_reached(old):
    old.succeed(old.pause(f"{GRAPHS}:form_beside", ORDER), answer="ACME")
    old.succeed(action="save", edits={"amount": 5})
    old.succeed(answer="today")
    old.succeed(answer="now")
    assert old.app.result()[1] == ["pay ACME today 5", "ship now 5"]


def test_each_send_gets_its_own_answer_and_argument(old):
    old.pause(f"{GRAPHS}:fan_out", ORDER)
    second = max(old.waiting(), key=lambda review: review.task_path)
    old.succeed(second, answer="no", argument_edits={"amount": 7})
    old.succeed(answer="yes")
    values, paid = old.app.result()
    assert (values["log"], paid) == (["pay yes 1", "pay no 7"], ["pay no 7", "pay yes 1"])


def test_an_async_graph_passes_a_breakpoint_with_an_edit(old):
    old.pause(f"{GRAPHS}:async_gated", ORDER, mode="async")
    old.succeed(edits={"amount": 5})
    assert old.app.result()[1] == ["pay 5", "ship 5"]


@on("1.1", "1.2", "newest")  # on Python 3.10, an async node cannot call interrupt()
def test_an_async_node_is_given_its_answer(old):
    old.pause(f"{GRAPHS}:async_approval", ORDER, mode="async")
    old.succeed(answer="yes")
    assert old.app.result()[1] == ["pay yes 250", "receipt 250"]


def test_edits_take_their_types_and_the_node_its_context(old):
    old.pause(f"{GRAPHS}:typed", ORDER)
    payee = {"name": "ACME", "limit": "7.50"}
    old.succeed(edits={"payee": payee, "due": "2031-02-03T04:05:06Z", "lines": [{"tea": 2}]})
    assert old.app.payments() == ["Decimal('7.50') 2031-02-03T04:05:06+00:00 [{'tea': 2}]"]


def test_a_factory_is_given_the_threads_config(old):
    old.load(old.spec(f"{GRAPHS}:made_for", name="approval"))
    old.succeed(old.pause(f"{GRAPHS}:approval", ORDER), answer="yes")
    assert old.app.payments() == ["pay yes 250", "receipt of t-1 250"]


def test_a_rejection_ends_the_run(old):
    old.succeed(old.pause(f"{GRAPHS}:gated", ORDER), action="reject")
    assert old.app.result() == ({"amount": 250, "log": []}, [])


def test_a_stale_answer_is_refused_and_never_reaches_the_next_question(old):
    run = old.decide(old.pause(f"{GRAPHS}:form", ORDER), answer="mine")
    old.app.answer("theirs")
    rows = old.app.rows()
    old.drain()
    run.refresh_from_db()
    assert (run.status, old.app.rows()) == ("refused", rows)
    assert old.app.read()["questions"] == ["When?"]


@pytest.mark.parametrize("graph", ["form", "nested_form"])
def test_nor_does_one_that_turns_stale_after_the_last_check(old, graph, monkeypatch):
    """The application answers while the run waits to clear an earlier bare answer."""
    old.pause(f"{GRAPHS}:{graph}", ORDER)
    old.app.call("write", "00000000-0000-0000-0000-000000000000", "__resume__", "earlier")
    old.sync()
    child, permits = old.host.child(old.app.python), []
    send = child.send

    def overtake(message):
        permits.extend([message] if isinstance(message, Permit) else [])
        if isinstance(message, Permit) and len(permits) == 3:  # the start, the claim, the clearing
            old.app.answer("theirs")
        send(message)

    monkeypatch.setattr(child, "send", overtake)
    run = old.carry_out(old.waiting()[0], answer="mine", confirm_repeat=True)
    assert (run.status, "just as the run began" in run.error) == ("failed", True)
    assert old.app.payments() == []


def test_an_answer_that_no_question_took_is_reported(old):
    old.succeed(old.pause(f"{GRAPHS}:form", ORDER), answer="ACME")
    run = old.carry_out(old.waiting()[0], answer="today", edits={"amount": 0})
    assert "without asking the question again" in run.result["warnings"][0]
    assert old.app.result() == ({"amount": 0, "log": ["nothing for ACME"]}, [])


def test_a_retried_node_gives_each_answer_to_its_own_question(old):
    old.succeed(old.pause(f"{GRAPHS}:retried_form", ORDER), answer="ACME")
    (old.app.folder / "flaky").touch()
    old.succeed(answer="today")
    assert old.app.result()[1] == ["pay ACME today 250"]


@on(*WITH_ONE_ID, "0.6-postgres")
def test_a_retry_shows_the_question_that_an_earlier_error_hides(old):
    old.start(f"{GRAPHS}:form", ORDER)
    (old.app.folder / "flaky").touch()
    with pytest.raises(ApplicationError, match="the directory is down"):
        old.app.answer({old.app.read()["ids"][0]: "ACME"})
    old.app.call("run", None)
    old.sync()
    assert (old.thread().status, old.waiting()) == ("failed", [])
    old.act(ActionRequest("retry"))
    assert [review.title for review in old.waiting()] == ["When?"]
    old.succeed(answer="today", confirm_repeat=True)
    assert old.app.result()[1] == ["pay ACME today 250"]
