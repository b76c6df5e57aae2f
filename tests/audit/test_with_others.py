"""What retention, live actions and hand-over do is neither tampering nor outside."""

import pytest
from langgraph.types import Command

from tests.audit.retention.support import FINAL_STAGE, KEY_STAGE, apply, erase_thread, in_store
from tests.audit.support import attached, findings
from tests.audit.test_bundles import imported, made, verified
from tests.runs.handover.conftest import owner, site  # noqa: F401
from tests.runs.live_actions.conftest import live  # noqa: F401
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from timetravel.audit.events import SHELL
from timetravel.audit.external_changes import notice_outside
from timetravel.audit.seals.actions import seal
from timetravel.audit.seals.verification import check_everything
from timetravel.audit.verification import export_lines, verify
from timetravel.errors import Invalid
from timetravel.models import Run, Thread
from timetravel.sources import actions
from timetravel.sources.sync import sync_source

pytestmark = pytest.mark.slow


def finish(app, source):
    app.start("nested")
    app.invoke("nested", "t-1", Command(resume=True))
    sync_source(source)
    seal()


@on_both_archives
def test_a_thinned_and_then_erased_thread_verifies_at_each_stage(archive, app, configure):
    finish(app, attached(app))
    thread = Thread.objects.get()
    whole = made(thread, unmasked=True)
    for stage in (KEY_STAGE, FINAL_STAGE):
        configure(retention=stage)
        assert apply().checkpoints
        report = check_everything()
        assert report.deleted and not report.findings
        assert "match their seals" in verified(made(thread, unmasked=True))
    erase_thread()
    assert findings() == [] and verify(export_lines())
    with pytest.raises(Invalid, match="has erased that thread"):
        imported(whole)


@on_both_stores
def test_a_trimmed_store_verifies_as_the_application_goes_on(db, app, configure):
    configure(retention=in_store("trim" if app.is_postgres else "delete"))
    source = attached(app)
    for _ in range(2):
        finish(app, source)
        assert apply().checkpoints and not check_everything().failing(strict=True)
        sync_source(source, full=True)
        seal()
        for stores in (True, False):
            assert not check_everything(stores=stores).failing(strict=True)


def test_a_removal_that_was_cut_off_is_not_tampering(db, app, monkeypatch):
    finish(app, source := attached(app))
    record = actions.record

    def die_at_the_end(event, **more):
        assert event != "source.removed"
        return record(event, **more)

    monkeypatch.setattr(actions, "record", die_at_the_end)
    with pytest.raises(AssertionError):
        actions.remove_source(actor=SHELL, source=source)
    assert not Thread.objects.exists() and findings() == []


def test_live_actions_are_the_dashboards_own(live):  # noqa: F811
    live.start("payout", fail=True)
    seal()
    for action, options in (
        ("retry", {}),
        ("rollback", {"checkpoint_id": live.before("send")}),
        ("edit", {"edits": {"amount": "99.50"}}),
        ("continue", {}),
    ):
        live.do(action, **options)
        seal()
    assert (notice_outside(), findings()) == (0, [])


@pytest.mark.parametrize("owner", ["mirrored", "attached"], indirect=True)
def test_a_decision_that_was_handed_over_is_not_outside(owner):  # noqa: F811
    for graph, proposal in (("approval", {"answer": True}), ("transfer", {})):
        (review,) = owner.pause(graph, graph)
        seal()
        run, decision = owner.decide(review, **proposal)
        owner.resume(decision, graph)
        assert owner.waiting(graph) == [] and Run.objects.get(pk=run.pk).status == "succeeded"
    assert (notice_outside(), findings()) == (0, [])
