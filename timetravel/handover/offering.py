"""Putting a decision on the feed, in place of queueing it for a worker."""

from timetravel.delivery import feed
from timetravel.models import Decision, Run
from timetravel.models.delivery import FeedEntry


def hand_over(decision: Decision, request: dict[str, object]) -> Run:
    """Called in the deciding transaction in place of queueing a run, with the thread's lock."""
    thread = decision.review.thread
    run = Run.objects.create(
        kind=Run.Kind.HANDOVER,
        live=True,
        thread=thread,
        review=decision.review,
        decision=decision,
        graph="",  # workers claim only the runs of graphs that they have loaded
        request=request,
    )
    feed.append(FeedEntry.Kind.DECISION, run, thread, {"decision": feed.decision_of(run)})
    return run
