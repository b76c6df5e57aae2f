"""What queues tell their reviewers. A receipt says that this was shown, so each form shows it."""

from collections.abc import Iterable

from timetravel.models import Review
from timetravel.web.views.markdown import render


def instructions_for(reviews: Iterable[Review]) -> list[tuple[str, str]]:
    """The title and the instructions, as HTML, of each of their queues that has any."""
    found = dict.fromkeys((review.queue_title, review.policy.instructions) for review in reviews)
    return [(title, render(text)) for title, text in found if text]
