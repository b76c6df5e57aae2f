from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection
from langgraph.types import Command

from tests.audit.support import attached, recorded
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from timetravel.audit.events import Event
from timetravel.audit.external_changes import notice_outside
from timetravel.conf import AuditConfig
from timetravel.models import Source
from timetravel.models.audit import Watermark
from timetravel.sources.sync import sync_source


def noticed(reviews):
    reviews.sync()
    notice_outside()
    resumes, edits = recorded(Event.RESUMED_OUTSIDE), recorded(Event.EDITED_OUTSIDE)
    return [details["nodes"] for details in resumes], [details.get("fields") for details in edits]


@pytest.mark.parametrize("seen_paused", [True, False])
def test_a_resume_by_the_application_is_recorded_once(reviews, seen_paused):
    for graph, value in (
        ("transfer", None),
        ("approval", Command(resume=True)),
        ("nested", Command(resume=True)),
    ):
        reviews.app.start(graph, graph)
        if seen_paused:
            noticed(reviews)
        reviews.app.invoke(graph, graph, value)
    reviews.app.start("plain", "never paused")
    assert sorted(noticed(reviews)[0]) == [["confirm"], ["confirm"], ["transfer_funds"]]
    Watermark.objects.all().delete()
    assert notice_outside() == 0


def test_an_answer_that_leaves_no_checkpoint_and_a_retry_count_too(reviews):
    reviews.pause("form")
    reviews.app.invoke("form", "t-1", Command(resume="Ada"))
    assert noticed(reviews) == ([["fill"]], [])
    reviews.carry_out(reviews.waiting()[0], answer=36)
    assert noticed(reviews) == ([["fill"]], [])

    (reviews.app.folder / "fail").touch()
    assert reviews.carry_out(reviews.pause("transfer", "t-2")).status == "failed"
    (reviews.app.folder / "fail").unlink()
    assert len(noticed(reviews)[0]) == 1
    reviews.app.invoke("transfer", "t-2", None)
    assert noticed(reviews)[0] == [["fill"], ["transfer_funds"]]


@pytest.mark.slow
def test_the_dashboards_own_work_is_not_outside_but_what_follows_it_is(reviews):
    reviews.carry_out(reviews.pause("transfer"), edits={"risk_score": 0.2})
    reviews.carry_out(reviews.pause("nested", "t-2"), answer=True)
    reviews.carry_out(reviews.pause("transfer", "t-3"), action="reject")
    reviews.pause("signoff", "t-4")
    for review in reviews.waiting("t-4"):
        reviews.carry_out(review, answer="yes")
    assert noticed(reviews) == ([], [])

    graph = reviews.app.graph("transfer")
    graph.update_state(reviews.app.config("t-1"), {"note": "changed by hand"})
    assert noticed(reviews) == ([], [["note"]])
    earlier = list(graph.get_state_history(reviews.app.config("t-1")))[-2]
    graph.invoke(None, earlier.config | {"metadata": {"timetravel_run": 999}})
    assert len(noticed(reviews)[1]) == 2

    page = signed_in("viewer").get(reviews.thread().get_absolute_url()).content.decode()
    assert page.count("Edited outside the dashboard") == 1
    assert page.count("Forked outside the dashboard") == 1


def test_a_breakpoint_that_the_run_did_not_stop_at_is_no_resume(reviews):
    Source.objects.update(interrupt_before=["second"])
    reviews.app.start("plain")
    assert noticed(reviews) == ([], [])


def test_history_from_before_a_source_was_attached_is_left_alone(db, app):
    for name in ("old", "waiting"):
        app.start("approval", name)
        app.graph("approval").update_state(app.config(name), {"note": "edited long ago"})
        app.invoke("approval", name, None)
    app.invoke("approval", "old", Command(resume=True))
    source = attached(app)
    assert notice_outside() == 0
    app.invoke("approval", "waiting", Command(resume=True))
    sync_source(source)
    assert notice_outside() == 1
    assert recorded(Event.RESUMED_OUTSIDE)[0]["thread_id"] == "waiting"


def test_a_source_may_expect_them(reviews, configure):
    configure(audit=AuditConfig(expect_outside=["bank"]))
    reviews.pause("transfer")
    reviews.app.invoke("transfer", "t-1", None)
    assert noticed(reviews) == ([], [])


@on_both_archives
def test_several_processes_record_one_entry(archive, app):
    source = attached(app)
    app.start("approval")
    app.invoke("approval", "t-1", Command(resume=True))
    sync_source(source)
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda _: (notice_outside(), connection.close())[0], range(4))
    assert sum(counts) == len(recorded(Event.RESUMED_OUTSIDE)) == 1
