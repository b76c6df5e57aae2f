import datetime as dt
import threading
from functools import partial

import pytest
from django.db import connection
from django.utils import timezone

from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from timetravel.conf import DeliveryConfig, QueueConfig
from timetravel.errors import Conflict, Invalid
from timetravel.models import Decision, Review, Run, Source
from timetravel.models.monitoring import Delivery
from timetravel.models.reviews import claimed_now
from timetravel.reviews import bulk, claims, queries
from timetravel.reviews.actions import decide
from timetravel.reviews.bulk import BulkItem, answer_together, decide_alike
from timetravel.reviews.tasks import tend_queues
from timetravel.reviews.validation import Proposal


def by(actor, review, **proposal):
    return decide(actor=actor, review=review, proposal=Proposal(**proposal))


def at_once(*calls):
    """What each call gave, or the Conflict that it raised."""
    barrier, results = threading.Barrier(len(calls)), [None] * len(calls)

    def run(at):
        barrier.wait()
        try:
            results[at] = calls[at]()
        except Conflict as error:
            results[at] = error
        finally:
            connection.close()

    threads = [threading.Thread(target=run, args=[at]) for at in range(len(calls))]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    return results


@pytest.fixture
def told(configure):
    """What has been queued for each channel. Nothing sends it here."""
    hook = {"url": "http://127.0.0.1:9/", "secret_env": "UNUSED"}
    configure(delivery=DeliveryConfig(channels={"team": hook, "leads": hook}))
    return lambda: [
        (endpoint.removeprefix("channels."), kind.removeprefix("review."))
        for endpoint, kind in Delivery.objects.order_by("pk").values_list("endpoint", "kind")
    ]


def test_a_claim_keeps_others_out_until_it_expires_or_is_taken_over(reviews, people, let_pass):
    review, (one, two, _) = reviews.pause("transfer"), people
    claims.claim_review(actor=one, review=review)
    for blocked in (
        partial(claims.claim_review, actor=two, review=review),
        partial(by, two, review),
    ):
        with pytest.raises(Conflict, match="reviewer-1 is working on this review"):
            blocked()
    assert not queries.free_for(two, queries.own_work(two)).exists()
    let_pass(601)
    assert claims.claim_review(actor=two, review=review).holder_name == "reviewer-2"
    assert claims.claim_review(actor=one, review=review, take_over=True).holder_name == "reviewer-1"
    assert by(one, review)


def test_an_assignment_does_not_expire_and_goes_only_to_those_who_may_decide(
    reviews, queue, people, let_pass
):
    queue(reviewers=["reviewer-1", "reviewer-2"])
    review, (one, two, _) = reviews.pause("transfer"), people
    signed_in("viewer")
    assert claims.colleagues(review) == ["reviewer-1", "reviewer-2"]
    for name in ("reviewer-3", "viewer", "nobody"):
        with pytest.raises(Invalid, match="may decide this review"):
            claims.assign(actor=one, review=review, to=name)
    claims.assign(actor=one, review=review, to="reviewer-2")
    claims.claim_review(actor=two, review=review)
    let_pass(10**6)
    assert list(queries.own_work(two).filter(claimed_now(), holder=two.key)) == [review]
    with pytest.raises(Conflict, match="reviewer-2 is assigned"):
        by(one, review)


@on_both_archives
def test_each_race_between_reviewers_has_one_winner(reviews, queue, people):
    queue(nodes=["confirm"], two_approvals_when="true")
    for number in range(3):
        review = reviews.pause("transfer", f"t-{number}")
        claimed = at_once(
            *(partial(claims.claim_review, actor=person, review=review) for person in people)
        )
        assert sum(isinstance(result, Review) for result in claimed) == 1
        claims.release(actor=people[0], review=review)
        decided = at_once(*(partial(by, person, review) for person in people))
        assert sum(isinstance(result, Run) for result in decided) == 1

        review = reviews.pause("approval", f"a-{number}")
        approved = at_once(*(partial(by, person, review, answer=True) for person in people))
        assert {type(result) for result in approved} == {type(None), Run, Conflict}
    reviews.drain()
    assert len(reviews.app.payments()) == 6


@pytest.mark.slow
@on_both_archives
def test_a_race_between_a_reviewer_and_a_deadline_has_one_winner(reviews, queue, people, let_pass):
    queue(default_after=60, default="approve")
    for number in range(5):
        review = reviews.pause("transfer", f"t-{number}")
        let_pass(61)
        mine, *_ = at_once(partial(by, people[0], review), tend_queues, tend_queues)
        winner = "system" if isinstance(mine, Conflict) else people[0].key
        assert [decision.actor for decision in review.decisions.all()] == [winner]
    reviews.drain()
    assert len(reviews.app.payments()) == 5


@pytest.mark.slow
def test_a_review_goes_overdue_is_escalated_and_gets_its_default(
    reviews, queue, people, told, let_pass
):
    queue(
        reviewers=["reviewer-1"],
        notify=["team"],
        deadline=60,
        escalate_after=120,
        escalate_to=["reviewer-2"],
        escalate_notify=["leads"],
        default_after=180,
        default_answer="no",
    )
    review, seen = reviews.pause("approval"), []
    for _ in range(3):
        tend_queues()
        tend_queues()
        review.refresh_from_db()
        seen.append((review.overdue, queries.waiting_count(people[1])))
        let_pass(61)
    assert seen == [(False, 0), (True, 0), (True, 1)]
    assert told() == [
        ("team", "new"),
        ("team", "overdue"),
        ("team", "escalated"),
        ("leads", "escalated"),
    ]

    claims.claim_review(actor=people[1], review=review)
    tend_queues()
    assert not Decision.objects.exists()
    let_pass(601)
    tend_queues()
    reviews.drain()
    decision = Decision.objects.get()
    assert (decision.actor, decision.shown["via"]) == ("system", "deadline")
    assert reviews.app.state("approval").values["outcome"] == "declined: 'no'"


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"default": "approve", "two_approvals_when": "true"}, "It takes two people"),
        ({"default_answer": True}, "A breakpoint takes no answer"),
    ],
)
def test_a_default_that_cannot_be_given_leaves_a_comment_and_the_review_open(
    reviews, queue, told, let_pass, settings, why
):
    queue(default_after=1, notify=["team"], **settings)
    review = reviews.pause("transfer")
    let_pass(2)
    tend_queues()
    tend_queues()
    assert why in review.comments.get().text
    assert (reviews.waiting(), told()) == ([review], [("team", "new"), ("team", "failed")])


def test_a_failed_run_is_told_once_and_never_retried_by_default(reviews, queue, told, let_pass):
    queue(notify=["team"], default_after=60, default="approve")
    (reviews.app.folder / "fail").touch()
    assert reviews.carry_out(reviews.pause("transfer")).status == "failed"
    let_pass(61)
    tend_queues()
    tend_queues()
    assert (told().count(("team", "failed")), Decision.objects.count()) == (1, 1)


def test_the_backlog_triggers_nothing_and_can_be_dismissed_and_restored(
    reviews, queue, people, told, let_pass
):
    queue(notify=["team"], deadline=1, escalate_after=1, default_after=1, default="approve")
    reviews.app.start("transfer", "old")
    Source.objects.update(attached_at=timezone.now())
    reviews.sync()
    (old,), one = reviews.waiting("old"), people[0]
    let_pass(5)
    tend_queues()
    assert (old.backlog, old.overdue, told(), Decision.objects.count()) == (True, False, [], 0)

    new, before = reviews.pause("transfer", "new"), reviews.app.rows()
    with pytest.raises(Invalid, match="Only the backlog"):
        bulk.dismiss(actor=one, review=new)
    assert bulk.dismiss_all(actor=one, reviews=queries.own_work(one)) == 1
    reviews.load(*reviews.specs.values())
    assert (list(queries.own_work(one)), reviews.app.rows()) == ([new], before)
    bulk.restore(actor=one, review=old)
    assert queries.waiting_count(one) == 2


def test_a_new_default_gives_waiting_reviews_their_whole_period(reviews, configure, let_pass):
    reviews.pause("transfer")
    let_pass(dt.timedelta(days=9).total_seconds())
    configure(queues={"q": QueueConfig(default_after=60, default="approve")})
    tend_queues()
    assert not Decision.objects.exists()


@pytest.mark.slow
def test_a_bulk_decision_has_a_result_for_each_item(reviews, people):
    paused = [reviews.pause("transfer", f"t-{number}") for number in range(4)]
    items, (one, two, _) = [BulkItem(review, review.checkpoint_id) for review in paused], people
    claims.claim_review(actor=two, review=paused[1])
    reviews.carry_out(paused[2], action="save", edits={"amount": "9000"})
    with pytest.raises(Invalid, match="needs a reason"):
        decide_alike(actor=one, items=items, choice="approve", reason="")
    with pytest.raises(Invalid, match="Only like reviews"):
        decide_alike(
            actor=one,
            items=[*items, BulkItem(reviews.pause("approval", "unlike"))],
            choice="approve",
            reason="x",
        )
    results = decide_alike(actor=one, items=items, choice="approve", reason="month end")
    assert [result.error[:20] for result in results] == [
        "",
        "reviewer-2 is workin",
        "The state was edited",
        "",
    ]
    reviews.drain()
    assert reviews.app.payments() == ["Decimal('250.00')"] * 2


def test_bulk_approval_never_voids_a_colleagues_corrections(reviews, queue, people):
    queue(two_approvals_when="true")
    plain, edited = reviews.pause("transfer", "a"), reviews.pause("transfer", "b")
    by(people[0], plain)
    by(people[0], edited, edits={"amount": "1"})
    one, other = decide_alike(
        actor=people[1], items=[BulkItem(plain), BulkItem(edited)], choice="approve", reason="ok"
    )
    assert one.run and "approved this with changes" in other.error


@pytest.mark.slow
def test_parallel_questions_are_answered_all_or_none(ask, reviews, people):
    calls = [("refund", {"order": order, "amount": 10}) for order in ("A1", "B2")]
    first, second = ask("per_call", *calls)

    def send(answer):
        answers = [
            (BulkItem(first), Proposal(answer={"type": "approve"})),
            (BulkItem(second), Proposal(answer=answer)),
        ]
        return answer_together(actor=people[0], answers=answers, reason="")

    with pytest.raises(Invalid, match="does not fit"):
        send({"type": "respond"})
    assert not Decision.objects.exists()
    send({"type": "approve"})
    reviews.drain()
    assert reviews.app.payments() == [
        "t-1 'refund' 'A1' 10.0 False",
        "t-1 'refund' 'B2' 10.0 False",
    ]
    assert reviews.thread().status == "done"


@pytest.mark.slow
def test_the_queue_page_takes_as_many_queries_for_many_reviews_as_for_one(
    reviews, queue, people, django_assert_max_num_queries
):
    queue(deadline=60, two_approvals_when="true")
    client, counts = signed_in("reviewer"), []
    for batch in (["a"], "bcdef"):
        for name in batch:
            by(people[0], review := reviews.pause("transfer", name))
            claims.comment(actor=people[0], review=review, text="<b>look</b>")
        with django_assert_max_num_queries(30) as queries:
            assert client.get("/reviews/").text.count("approved, 1 of 2") == len(
                reviews.source.threads.all()
            )
        counts.append(len(queries))
    assert counts[0] == counts[1]
    assert "&lt;b&gt;look" in client.get(review.get_absolute_url()).text
