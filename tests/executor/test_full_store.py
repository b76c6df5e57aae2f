"""A store with room for a checkpoint, but none for the writes that led to it."""

from tests.support import bank
from tests.support.apps import on_both_stores

REFUSE = {
    "sqlite": "CREATE TRIGGER full BEFORE INSERT ON writes BEGIN SELECT RAISE(FAIL, 'full'); END",
    "postgres": "ALTER TABLE checkpoint_writes ADD CHECK (false) NOT VALID",
}


@on_both_stores
def test_a_run_that_saves_only_its_checkpoints_says_so_and_is_not_offered_again(desk):
    review = desk.pause("approval")
    desk.app.execute(REFUSE["postgres" if desk.app.address.startswith("postgres") else "sqlite"])
    run = desk.carry_out(review, answer=False)
    review.refresh_from_db()
    thread = desk.thread()
    assert (run.status, review.status) == ("failed", "decided")
    assert desk.app.state(bank.approval).values["outcome"] == "declined: False"
    assert (thread.standing, thread.next) == ("done", [])
    assert run.error and thread.reviews.get() == review
