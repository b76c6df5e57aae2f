"""Names that the product itself no longer uses, and that an earlier release's users may."""

from django.template import Context, Template

from tests.archive.reading import rows_of
from tests.support import bank
from timetravel.archive.history import ArchivedHistory, NewHistory
from timetravel.archive.queries import with_id
from timetravel.archive.steps import Steps
from timetravel.models import Thread
from timetravel.web.timeline import Timeline

OVERRIDDEN_ROW = """
{% load timetravel_desk timetravel_evidence timetravel_operations timetravel_retention %}
{% retention_of thread as kept %}{{ kept.holds|length }} holds
{% for row in timeline.rows %}
{% decisions_at row.point.key as decided %}{% for decision in decided %}decided{% endfor %}
{% outside_actions row as outside %}{% operations_at thread row.point as acted %}
{{ outside|join:"" }}{{ acted|join:"" }}{% lanes_below row timeline %}
{% passing_lanes timeline row %}
{% endfor %}
"""


def test_an_overridden_timeline_template_still_renders(desk):
    desk.decide(desk.pause(bank.approval), answer="no")
    thread = desk.thread()
    timeline = Timeline(thread, Steps(thread), thread.head)
    page = Template(OVERRIDDEN_ROW).render(Context({"thread": thread, "timeline": timeline}))
    assert "0 holds" in page
    assert (page.count("decided"), page.count("<svg")) == (1, 2 * len(timeline.rows))


def test_rows_at_hand_read_like_archived_ones(desk):
    desk.app.start(bank.nested)
    desk.sync()
    thread = desk.thread()
    at_hand = NewHistory(thread, rows_of(desk.app.address))
    assert at_hand.standing.heads == ArchivedHistory(thread).standing.heads
    assert len(at_hand.standing.waiting) == 1
    assert Thread.objects.get(with_id(thread.head_id)) == Thread.objects.get(with_id("T-"))
