"""A store that is shared with another archive, or with an application that resumes by itself."""

import threading
from contextlib import contextmanager

import pytest
from langgraph.types import Command

from tests.runs.test_stopping import hanging_run, kill_child
from tests.support import archives
from tests.support.apps import on_both_stores
from tests.support.dashboards import wait_for
from tests.support.reviews import Reviews, signed_in
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, Steps
from timetravel.audit.external_changes import notice_outside
from timetravel.client import claim
from timetravel.errors import Conflict
from timetravel.models import AuditEntry
from timetravel.reviews.receipts import receipts_of
from timetravel.threads.findings import findings_of


@pytest.fixture
def new_archive(sqlite_template, tmp_path_factory, app, host):
    """Attaches the same store to an archive that knows nothing yet."""

    @contextmanager
    def opened():
        folder = tmp_path_factory.mktemp("archive")
        with archives.sqlite_archive(sqlite_template, folder), Reviews(app, host) as reviews:
            reviews.sync()
            yield reviews

    return opened


@pytest.mark.slow
@on_both_stores
@pytest.mark.parametrize(
    ("graph", "proposal"),
    [
        ("approval", {"answer": True}),
        ("transfer", {"edits": {"note": "x"}}),
        ("nested", {"answer": True}),
    ],
)
def test_a_payment_that_died_with_its_archive_is_not_offered_as_new(
    new_archive, configure, graph, proposal
):
    with new_archive() as reviews:
        finished = hanging_run(reviews, graph, **proposal)[2]
        kill_child(reviews)
        finished()
    answer = {name: value for name, value in proposal.items() if name == "answer"}
    with new_archive() as reviews:
        (review,) = reviews.waiting()
        with pytest.raises(Conflict, match="was just started by"):
            reviews.decide(review, confirm_repeat=True, **answer)
        configure(quiet_period=1e-9)
        for attempt in (answer, {"action": "save", "edits": {"note": "y"}}):
            with pytest.raises(Conflict, match="no record of that run"):
                reviews.decide(review, **attempt)
        assert "no record of that run" in signed_in("reviewer").get(review.get_absolute_url()).text
        assert len(reviews.app.payments()) == 1
        assert reviews.carry_out(review, confirm_repeat=True, **answer).status == "succeeded"


@pytest.mark.slow
def test_another_archives_edit_is_not_taken_for_that_of_our_run_of_the_same_number(new_archive):
    with new_archive() as reviews:
        theirs = reviews.carry_out(reviews.pause("transfer"), action="save", edits={"note": "x"})
    with new_archive() as reviews:
        ours = reviews.carry_out(reviews.waiting()[0])
        authors = [(s.origin, s.summary.get("run")) for s in Steps(reviews.thread()).values()]
    assert (ours.pk, ours.status) == (theirs.pk, "succeeded")
    assert authors[-3:] == [("update", None), ("loop", ours.pk), ("loop", ours.pk)]


def test_a_queued_decision_is_refused_if_the_application_claims_the_step_first(reviews):
    review = reviews.pause("approval")
    run = reviews.decide(review, answer=True)
    with claim(reviews.app.graph("approval"), reviews.app.config("t-1")):
        reviews.drain()
    run.refresh_from_db()
    assert (run.status, "by the application" in run.error) == ("refused", True)
    reviews.sync()
    assert reviews.carry_out(reviews.waiting()[0], answer=True).status == "succeeded"
    assert len(reviews.app.payments()) == 1


def says_it_ran_twice(reviews, run):
    run.refresh_from_db()
    thread, warning = reviews.thread(), run.result["warnings"][0]
    found = findings_of(ArchivedHistory(thread), Steps(thread), Catalog())[0]
    assert warning.startswith("confirm ran twice")
    (receipt,) = receipts_of(thread)
    assert receipt.ran_twice == found.detail == warning
    assert (receipt.stored, receipt.confirmed, receipt.answer) == (False, True, True)
    assert signed_in("reviewer").get(run.get_absolute_url()).text.count("confirm ran twice") == 2


def test_an_answer_by_id_that_ends_first_is_noticed_by_the_run(reviews):
    _, run, finished = hanging_run(reviews, "approval", answer=True)
    (asked,) = reviews.app.state("approval").interrupts
    reviews.app.invoke("approval", "t-1", Command(resume={asked.id: "no"}))
    (reviews.app.folder / "hang").unlink()
    finished()
    says_it_ran_twice(reviews, run)
    assert (run.status, reviews.app.state("approval").values["outcome"]) == (
        "failed",
        "declined: 'no'",
    )


def test_an_answer_by_id_that_ends_later_is_noticed_after_the_run(reviews, tmp_path):
    review, elsewhere = reviews.pause("approval"), tmp_path / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "hang").touch()
    (asked,) = reviews.app.state("approval").interrupts
    config = {"configurable": {"thread_id": "t-1", "folder": str(elsewhere)}}
    arguments = Command(resume={asked.id: True}), config
    slow = threading.Thread(target=reviews.app.graph("approval").invoke, args=arguments)
    slow.start()
    wait_for((elsewhere / "ledger").exists)
    run = reviews.carry_out(review, answer=True)
    assert (run.status, run.result.get("warnings")) == ("succeeded", None)
    (elsewhere / "hang").unlink()
    slow.join()
    reviews.sync()
    notice_outside()
    says_it_ran_twice(reviews, run)
    assert AuditEntry.objects.filter(event="run.repeated").count() == 1
