import datetime as dt

import pytest
from django.utils import timezone
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from timetravel import conf
from timetravel.conf import DeliveryConfig
from timetravel.models import Run
from timetravel.models.monitoring import Delivery
from timetravel.monitoring.notifications.messages import Notification
from timetravel.runs.handover import alert_untaken

HOUR = dt.timedelta(hours=1)


@pytest.fixture
def pager(owner, configure):
    channel = {"url_env": "PAGER_URL", "secret_env": "PAGER_SECRET"}
    configure(
        delivery=DeliveryConfig(channels={"ops": channel}),
        queues={"payments": conf.QueueConfig(notify=["ops"])},
    )


def an_hour_later():
    Run.objects.update(created_at=timezone.now() - HOUR)
    alert_untaken()
    return list(Delivery.objects.filter(kind="review.untaken"))


@on_both_archives
def test_a_decision_that_nobody_takes_is_told_once_and_stays_on_offer(owner, pager):
    [review] = owner.pause("approval")
    run, decision = owner.decide(review, answer=True)
    alert_untaken()
    assert not Delivery.objects.filter(kind="review.untaken").exists()

    [told] = an_hour_later()
    assert (told.endpoint, told.review_id) == ("channels.ops", review.pk)
    assert (
        Notification(told)
        .as_text()[0]
        .startswith("[payments] Decision not taken by the application")
    )
    assert an_hour_later() == [told]
    assert "has not taken this decision" in signed_in("reviewer").get(run.get_absolute_url()).text

    owner.resume(decision, "approval")
    run.refresh_from_db()
    assert (run.status, run.result, len(owner.app.payments())) == ("succeeded", {}, 1)


def test_waiting_behind_an_earlier_run_is_not_the_applications_delay(owner, pager):
    first, second = (owner.decide(review, answer=True)[0] for review in owner.pause("signoff"))
    earlier = Run.objects.filter(pk=first.pk)
    earlier.update(status="running")
    assert an_hour_later() == []
    earlier.update(status="succeeded", finished_at=timezone.now())
    assert an_hour_later() == []
    earlier.update(finished_at=timezone.now() - HOUR)
    assert [told.review_id for told in an_hour_later()] == [second.review_id]


@pytest.mark.parametrize("own", [None, ["notify"]])
def test_the_calls_breakpoints_do_not_lift_those_of_the_source(owner, own):
    ran = []
    steps = [
        ("ask", lambda state: interrupt("Go on?") and {}),
        ("transfer_funds", lambda state: ran.append("paid")),
        ("notify", lambda state: {}),
    ]
    builder = StateGraph(MessagesState).add_sequence(steps).add_edge(START, "ask")
    graph = builder.compile(checkpointer=owner.saver)
    graph.invoke({"messages": []}, owner.app.config("t-1"))
    _, decision = owner.decide(owner.waiting()[0], answer=True)
    owner.client.resume(decision, graph, interrupt_before=own)
    assert (ran, graph.get_state(owner.app.config("t-1")).next) == ([], ("transfer_funds",))
