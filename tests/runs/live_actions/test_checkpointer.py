"""Live actions where the archive is itself the store."""

import pytest

import timetravel
from tests.runs.live_actions.conftest import Live
from tests.support.reviews import Reviews
from timetravel.runs.process import RunnerProcess

pytestmark = pytest.mark.slow


@pytest.fixture
def live(archive, app, monkeypatch):
    """A child finds the archive by its environment, so this one cannot be shared."""
    monkeypatch.setenv("TIMETRAVEL_DATABASE_URL", archive)
    host = RunnerProcess()
    with Reviews(app, host) as reviews, timetravel.Checkpointer() as saver:
        reviews.callback(host.close)
        yield Live(reviews, saver)


def test_a_checkpointers_threads_are_edited_retried_rolled_back_and_continued(live):
    live.start("siblings", fail=True)
    before = live.stored()
    live.do("edit", edits={"amount": "10"})
    live.do("retry")
    assert (live.ran, live.app.payments()) == (["email", "close"], ["Decimal('10')"])
    live.do("rollback", live.before("close"), edits={"note": "again"})
    assert (live.state.next, live.state.values["note"]) == (("close",), "again")
    live.do("continue")
    assert (live.ran, live.thread.status) == (["email", "close", "close"], "done")
    assert before.items() < live.stored().items()

    live.saver.delete_thread("t-1")
    live.start("journal", {"log": ["in"]})
    live.do("rollback", live.before("two"))
    assert live.state.values["log"] == live.archived()["log"] == ["in", "one"]
    live.do("continue")
    assert live.state.values["log"] == ["in", "one", "two", "three"]
