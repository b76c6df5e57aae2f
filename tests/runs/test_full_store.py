"""A store with room for a checkpoint, but none for the writes that led to it."""

from tests.support import bank
from tests.support.apps import on_both_stores
from timetravel.archive.store_claims import claim_token
from timetravel.formats.channels import CLAIM
from timetravel.formats.store_claims import Claimant, claim_id


def refuse_writes(app, unless):
    if app.is_postgres:
        app.execute(f"ALTER TABLE checkpoint_writes ADD CHECK (channel = '{unless}') NOT VALID")
    else:
        app.execute(
            f"CREATE TRIGGER full BEFORE INSERT ON writes WHEN NEW.channel != '{unless}' "
            "BEGIN SELECT RAISE(FAIL, 'full'); END"
        )


@on_both_stores
def test_a_run_whose_claim_finds_no_room_runs_nothing(reviews):
    review = reviews.pause("approval")
    refuse_writes(reviews.app, unless="")
    run = reviews.carry_out(review, answer=True)
    assert (run.status, review.status, reviews.app.payments()) == ("refused", "open", [])
    assert run.started_at is None


@on_both_stores
def test_a_run_that_saves_only_its_checkpoints_says_so_and_is_not_offered_again(reviews):
    review = reviews.pause("approval")
    refuse_writes(reviews.app, unless=CLAIM)
    run = reviews.carry_out(review, answer=False)
    review.refresh_from_db()
    thread = reviews.thread()
    assert (run.status, review.status) == ("failed", "decided")
    assert reviews.app.state(bank.approval).values["outcome"] == "declined: False"
    assert (thread.standing, thread.next) == ("done", [])
    assert run.error and thread.reviews.get() == review


def test_a_claim_whose_reply_was_lost_does_not_stand_in_its_own_archives_way(reviews):
    review = reviews.pause("approval")
    refuse_writes(reviews.app, unless="")
    run = reviews.carry_out(review, answer=True)
    assert run.status == "refused"
    reviews.app.execute("DROP TRIGGER full")
    (head,) = reviews.app.execute("SELECT max(checkpoint_id) FROM checkpoints")[0]
    config = {"configurable": {"thread_id": "t-1", "checkpoint_ns": "", "checkpoint_id": head}}
    arrived = [(CLAIM, Claimant(claim_token(run), "this run").row())]
    reviews.app.saver.put_writes(config, arrived, claim_id(head, 1))
    reviews.sync()
    assert reviews.carry_out(reviews.waiting()[0], answer=True).status == "succeeded"
    assert len(reviews.app.payments()) == 1
