"""Going on after a failure is held to the rules of the review's queue."""

import pytest

from tests.support.reviews import REVIEWER
from timetravel.accounts.permissions import actor_for
from timetravel.accounts.users import set_roles
from timetravel.audit.events import SHELL
from timetravel.conf import DeliveryConfig, QueueConfig, read_section
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.models.monitoring import Delivery
from timetravel.reviews.actions import decide
from timetravel.reviews.claims import claim_review
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.history import first_approval
from timetravel.reviews.notifications import announce_news
from timetravel.reviews.policies import proposal_for
from timetravel.reviews.queries import waiting_count
from timetravel.reviews.receipts import receipts_of
from timetravel.reviews.validation import Proposal
from timetravel.runs.finish import cancel_run

pytestmark = pytest.mark.slow


@pytest.fixture
def people(archive):
    users = [set_roles(actor=SHELL, name=f"reviewer-{n}", roles=["reviewer"]) for n in (1, 2, 3)]
    return list(map(actor_for, users))


def approved_by(mishap, *people):
    proposal = proposal_for(ReviewContext(mishap.review), "approve")
    return [decide(actor=actor, review=mishap.review, proposal=proposal) for actor in people][-1]


def test_only_the_queues_reviewers_see_it_and_deal_with_it(mishap, configure, people):
    first, second, outsider = people
    configure(queues={"wires": QueueConfig(reviewers=["reviewer-1", "reviewer-2"])})
    mishap.start("batched").raises()
    assert list(map(waiting_count, people)) == [1, 1, 0]
    for action in ("retry", "end"):
        with pytest.raises(Forbidden, match="reviewer-1, reviewer-2"):
            mishap.ask(action, actor=outsider)
    claim_review(actor=first, review=mishap.review)
    with pytest.raises(Conflict, match="Take it over first"):
        mishap.ask("retry", actor=second)
    run = mishap.ask("retry", actor=first)
    with pytest.raises(Forbidden):
        cancel_run(actor=outsider, run=run)
    assert mishap.finish(run).status == "succeeded"


@pytest.mark.parametrize("name", ["batched", "per_call"])
def test_what_took_two_people_takes_two_to_go_on_each_time(mishap, configure, people, name):
    first, second, third = people
    configure(queues={"wires": QueueConfig(two_approvals_when="args.amount > 100")})
    mishap.start(name).raises(lambda: approved_by(mishap, first, second))
    assert mishap.ask("retry", actor=first) is None
    assert first_approval(mishap.review) is None  # it does not count towards answering again
    with pytest.raises(Conflict, match="somebody else"):
        mishap.ask("retry", actor=first)
    mishap.is_killed(lambda: mishap.ask("retry", actor=second), took_effect=True)

    assert mishap.ask("retry", actor=third, confirm_repeat=True) is None
    assert mishap.ask("result", mishap.receipt(), actor=first) is None
    mishap.recover("result", mishap.receipt(), actor=third)
    assert mishap.owner.wired == ["wired 150"]
    history = receipts_of(mishap.reviews.thread())[0].history
    assert [(entry.by.name[-1], entry.did, entry.voided) for entry in history] == [
        ("1", "gave a first approval", False),
        ("2", "answered", False),
        ("1", "gave a first approval to go on", False),
        ("2", "tried again", False),
        ("3", "gave a first approval to go on", True),
        ("1", "gave a first approval to go on", False),
        ("3", "gave a result by hand", False),
    ]


def test_one_person_may_end_what_two_approved(mishap, configure, people):
    configure(queues={"wires": QueueConfig(two_approvals_when="args.amount > 100")})
    mishap.start("batched").raises(lambda: approved_by(mishap, *people[:2]))
    mishap.recover("end", actor=people[2])
    assert (mishap.owner.state.next, mishap.owner.wired) == ((), [])


def test_a_nodes_result_is_held_to_the_rules_for_an_edit(mishap, configure, people):
    rules = QueueConfig(two_approvals_when="state.amount > 500", editable=["amount", "reference"])
    configure(queues={"wires": rules})
    mishap.start("later").raises()
    with pytest.raises(Invalid, match="log may not be edited"):
        mishap.ask("result", {"pay": {"result": {"log": ["paid"]}}})
    assert mishap.ask("result", {"pay": {"result": {"amount": 9000}}}, actor=people[0]) is None
    mishap.recover("result", mishap.receipt(), actor=people[0])
    assert mishap.owner.state.values["amount"] == 150


def test_a_result_does_not_stand_in_for_another_queues_node(mishap, configure):
    configure(queues={"payments": QueueConfig(nodes=["pay"], reviewers=["finance-1"])})
    mishap.start("later").raises()
    with pytest.raises(Forbidden, match="may stand in for pay"):
        mishap.ask("result", mishap.receipt())


@pytest.mark.parametrize("name", ["question", "gated"])
def test_an_edit_saved_after_the_failure_is_not_run_on_the_old_approval(mishap, name):
    mishap.start(name).raises()
    save = Proposal("save", edits={"amount": 9000})
    mishap.finish(decide(actor=REVIEWER, review=mishap.review, proposal=save))
    for arguments in (["retry"], ["result", mishap.receipt()]):
        with pytest.raises(Conflict, match="no longer the one that was approved"):
            mishap.ask(*arguments)
    mishap.recover("end")
    assert mishap.ledger == []


@pytest.mark.parametrize("name", ["question", "gated"])
def test_the_decisions_own_edit_is_what_is_tried_again(mishap, name):
    mishap.start(name).is_killed(lambda: mishap.approve(edits={"amount": 15}), took_effect=False)
    mishap.recover("retry")
    assert set(mishap.owner.wired) == {"wired 15"}


def test_the_queue_is_told_once_of_each_attempt_that_leaves_it_stuck(mishap, configure):
    def told():
        announce_news()
        announce_news()
        return [found.data["needs_attention"] for found in Delivery.objects.order_by("pk")]

    channels = {"channels": {"finance": {"apprise_env": "CHAT_URL"}}}
    delivery = read_section(DeliveryConfig, channels)
    configure(queues={"wires": QueueConfig(notify=["finance"])}, delivery=delivery)
    mishap.start("batched")
    assert told() == [False]
    mishap.raises()
    assert told() == [False, True]
    mishap.is_cancelled(lambda: mishap.ask("retry"))
    assert told() == [False, True, True]
    mishap.recover("retry")
    assert told() == [False, True, True]
