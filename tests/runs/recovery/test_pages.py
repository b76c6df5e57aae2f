"""The page for an unfinished run, for each person who may come to it."""

import re

import pytest

from tests.runs.recovery import test_shared_task as trips
from tests.support.reviews import signed_in
from timetravel.conf import QueueConfig
from timetravel.models import Run, Source

PAGE = "/threads/1/recover/"


def text_of(response):
    return " ".join(response.text.split())


def send(client, button, **typed):
    """Submits the form as the page now shows it."""
    hidden = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', client.get(PAGE).text)
    form = dict(hidden) | {"do": button, "reason": "spoke to the bank"} | typed
    return client.post(PAGE, form, follow=True)


def test_it_is_reached_from_the_queue_and_the_thread_and_names_who_may_act(mishap):
    mishap.start("batched").raises()
    viewer = signed_in("viewer")
    assert "needs attention" in viewer.get("/reviews/?view=attention").text
    assert PAGE in viewer.get("/threads/1/").text
    page = text_of(viewer.get("/reviews/1/", follow=True))
    assert "you need the role reviewer or admin" in page and "End the run" not in page
    assert send(viewer, "end").status_code == 403
    Source.objects.update(hand_over=True)
    page = text_of(signed_in("reviewer").get(PAGE))
    assert "Whoever runs the application" in page and "End the run" not in page


@pytest.mark.slow
def test_a_refused_result_is_offered_again_and_nothing_repeats_unconfirmed(mishap):
    run, reviewer = mishap.start("routed").is_killed(), signed_in("reviewer")
    finding = {"finding": "effect", "reason": "it is on the statement"}
    settled = reviewer.post(f"{PAGE}?settle={run.pk}", finding, follow=True)
    assert "found to have taken effect" in text_of(settled)
    refused = send(reviewer, "go", work0="run")
    assert refused.status_code == 409 and "(confirm_repeat)" not in refused.text
    assert "must be JSON" in send(reviewer, "go", work0="result", work0_text="Ref 77").text
    given = {"work0": "result", "work0_text": '{"reference": "Ref 77"}'}
    send(reviewer, "go", **given)
    mishap.reviews.drain()
    page = text_of(reviewer.get(PAGE))
    assert "choose one of tell" in page and "Ref 77&quot;}</textarea>" in page
    send(reviewer, "go", **given, work0_goto="tell")
    mishap.reviews.drain()
    assert mishap.ledger == ["told Ref 77", "wired 150"]


@pytest.mark.slow
def test_a_second_person_approves_exactly_what_the_first_gave(mishap, configure):
    mishap.start("batched").raises()
    configure(queues={"wires": QueueConfig(two_approvals_when="args.amount > 100")})
    first, second = signed_in("reviewer"), signed_in("admin")
    page = text_of(send(first, "go", work0="result", work0_text="Ref 77"))
    assert "the second must come from somebody else" in page and Run.objects.count() == 1
    assert send(first, "second").status_code == 409
    assert send(second, "second", work0="result", work0_text="Ref 78").status_code == 400
    assert "Ref 77" in second.get(PAGE).text
    send(second, "second", work0="run")
    mishap.reviews.drain()
    assert mishap.owner.state.values["messages"][-1].text == "Heard: Ref 77 / Mailed"
    assert mishap.owner.wired == []


@pytest.mark.slow
def test_a_reviewer_settles_and_cancels_an_attempt_from_its_own_page(mishap):
    def press(run, route, **typed):
        page = reviewer.get(run.get_absolute_url(), follow=True).text
        reviewer.post(re.search(rf'action="([^"]*/{route}/)"', page)[1], typed)
        run.refresh_from_db()
        return run.status

    reviewer = signed_in("reviewer")
    mishap.start("batched").raises()
    assert press(mishap.ask("retry"), "cancel") == "cancelled"
    run = mishap.is_killed(lambda: mishap.ask("retry"))
    assert press(run, "settle", finding="no-effect", reason="not on the statement") == "failed"
    assert PAGE in reviewer.get(run.get_absolute_url(), follow=True).text


@pytest.mark.slow
def test_a_call_that_may_have_paid_is_tried_again_only_when_that_is_chosen(mishap):
    reviewer = signed_in("reviewer")
    mishap.start("batched").raises()
    assert not re.search(r'name="work0"[^>]* checked', reviewer.get(PAGE).text)
    assert "Choose what to do about wire." in send(reviewer, "go").text
    assert Run.objects.count() == 1
    send(reviewer, "go", work0="run")
    mishap.reviews.drain()
    assert mishap.owner.wired == ["wired 150"]


@pytest.mark.slow
def test_settling_asks_only_about_calls_that_may_have_been_running(reviews):
    trips.start(reviews, "Lima", "Bern")
    assert trips.approve(reviews) == "unknown"
    page = signed_in("reviewer").get(Run.objects.get().get_absolute_url()).text
    assert "Lima" in page and "Bern" not in page
