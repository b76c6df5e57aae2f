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
def test_a_run_whose_claim_finds_no_room_runs_nothing(desk):
    review = desk.pause("approval")
    refuse_writes(desk.app, unless="")
    run = desk.carry_out(review, answer=True)
    assert (run.status, review.status, desk.app.payments()) == ("refused", "open", [])
    assert run.started_at is None


@on_both_stores
def test_a_run_that_saves_only_its_checkpoints_says_so_and_is_not_offered_again(desk):
    review = desk.pause("approval")
    refuse_writes(desk.app, unless=CLAIM)
    run = desk.carry_out(review, answer=False)
    review.refresh_from_db()
    thread = desk.thread()
    assert (run.status, review.status) == ("failed", "decided")
    assert desk.app.state(bank.approval).values["outcome"] == "declined: False"
    assert (thread.standing, thread.next) == ("done", [])
    assert run.error and thread.reviews.get() == review


def test_a_claim_whose_reply_was_lost_does_not_stand_in_its_own_archives_way(desk):
    review = desk.pause("approval")
    refuse_writes(desk.app, unless="")
    run = desk.carry_out(review, answer=True)
    assert run.status == "refused"
    desk.app.execute("DROP TRIGGER full")
    (head,) = desk.app.execute("SELECT max(checkpoint_id) FROM checkpoints")[0]
    config = {"configurable": {"thread_id": "t-1", "checkpoint_ns": "", "checkpoint_id": head}}
    arrived = [(CLAIM, Claimant(claim_token(run), "this run").row())]
    desk.app.saver.put_writes(config, arrived, claim_id(head, 1))
    desk.sync()
    assert desk.carry_out(desk.waiting()[0], answer=True).status == "succeeded"
    assert len(desk.app.payments()) == 1
