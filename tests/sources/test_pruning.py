"""An application's own `prune` leaves the archived history joined to the head."""

import io
import json

import pytest
from django.core.management import call_command
from langgraph.types import Command

from tests.archive.reading import ingest, open_reviews, thread
from tests.monitoring.health.support import program
from tests.support.pages import compact
from tests.support.reviews import signed_in
from timetravel.archive.history import ArchivedHistory, Steps
from timetravel.experiments.comparison import ThreadBranches
from timetravel.management.arguments import find_checkpoint
from timetravel.models import Checkpoint, Revision
from timetravel.runs.live_actions.preconditions import line_to
from timetravel.threads.views.tabs import changes_panel

pytestmark = pytest.mark.parametrize("app", ["postgres"], indirect=True)


def live_line():
    """Each step from the first to the head, and whether the store has dropped it."""
    found = thread()
    return [(step.step, step.gone) for step in reversed(line_to(Steps(found), found.head_id))]


@pytest.mark.parametrize("full", [False, True])
def test_the_head_keeps_its_parent_and_what_its_step_did(following, app, full):
    app.start("approval")
    sync = following(app.address)
    before = list(Checkpoint.objects.order_by("step").values_list("parent_id", "summary"))
    app.saver.prune(["t-1"], strategy="keep_latest")
    sync.run(full=full)
    assert list(Checkpoint.objects.order_by("step").values_list("parent_id", "summary")) == before
    assert live_line() == [(-1, True), (0, True), (1, False)]
    assert (len(open_reviews()), Revision.objects.count()) == (1, 0)
    assert Steps(thread())[find_checkpoint(thread(), "before:prepare")].step == 0


def test_a_pruned_threads_review_is_carried_out_once(reviews, app):
    review = reviews.pause("approval")
    app.saver.prune(["t-1"], strategy="keep_latest")
    reviews.sync()
    assert (reviews.carry_out(review, answer=True).status, len(app.payments())) == ("succeeded", 1)
    assert [step for step, _ in live_line()] == [-1, 0, 1, 2, 3]


def test_a_head_that_was_pruned_before_any_sync_saw_it_follows_a_gap(following, app):
    app.start("approval")
    sync = following(app.address)
    app.invoke("approval", "t-1", Command(resume=True))
    app.saver.prune(["t-1"], strategy="keep_latest")
    sync.run()
    assert live_line() == [(-1, True), (0, True), (1, True), (3, False)]
    summary = Checkpoint.objects.get(step=3).summary
    assert (summary["nodes"], summary["changed"]) == (["confirm", "receipt"], ["log", "outcome"])
    assert ThreadBranches(thread()).tips == [thread().head]
    page = signed_in("viewer").get(thread().get_absolute_url())
    assert "1 checkpoint left the store unseen" in page.text
    assert "the 1 checkpoint before it that the store dropped" in compact(page)
    changes = changes_panel(ArchivedHistory(thread()), Checkpoint.objects.get(step=3), None)
    assert [change.name for change in changes["changes"]] == ["outcome", "log"]
    diff = program().get(f"/api/v1/threads/{thread().pk}/diff/").json()
    assert diff["changed_fields"] == ["outcome", "log"]
    call_command("diff", "t-1", "--json", stdout=(printed := io.StringIO()))
    assert json.loads(printed.getvalue()) == diff


def test_a_thread_id_that_is_used_again_starts_a_history_of_its_own(archive, app):
    app.start("approval")
    ingest(app.address)
    app.saver.delete_thread("t-1")
    app.start("approval")
    ingest(app.address)
    assert live_line() == [(-1, False), (0, False), (1, False)]
