"""A posted form acts once, also when it arrives twice at the same moment, and keeps its result."""

import datetime as dt
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
from django.db import connection
from django.test import Client
from django.utils import timezone

from tests.support.archives import on_both_archives
from tests.support.pages import hidden_inputs
from tests.support.reviews import signed_in
from timetravel import submissions
from timetravel.accounts.users import issue_link, set_roles
from timetravel.archive.erasure import erase_thread
from timetravel.audit.events import SHELL, Event
from timetravel.models import AuditEntry, Decision, SignInLink, Submission, Token

NEW_TOKEN = {"name": "bot", "role": "viewer", "everywhere": "on", "expires": "30d"}


def token_of(reply):
    return {"csrfmiddlewaretoken": hidden_inputs(reply)["csrfmiddlewaretoken"]}


def twice_at_once(client, url, form):
    """Two copies of a client, and the reply that each got."""
    together = threading.Barrier(2)

    def post(_):
        twin = Client()
        twin.cookies = deepcopy(client.cookies)
        together.wait()
        try:
            return twin, twin.post(url, form)
        finally:
            connection.close()

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(post, range(2)))


def secret_in(reply):
    return re.search(r'id="secret".*?value="([^"]+)"', reply.text, re.S)[1]


@on_both_archives
def test_two_requests_at_once_make_one_secret_and_both_show_it(archive):
    admin = signed_in("admin")
    forms = {"/tokens/": NEW_TOKEN, "/people/": {"name": "bo", "role": "viewer"}}
    for url, form in forms.items():
        sent = form | token_of(admin.get(url))
        (secret,) = {secret_in(reply) for _, reply in twice_at_once(admin, url, sent)}
        assert secret[-30:] not in str(list(Submission.objects.values()))
        assert 'id="secret"' not in admin.get(url).text
    assert (Token.objects.count(), SignInLink.objects.count()) == (1, 1)


def test_a_link_that_is_sent_twice_signs_in_once_and_only_that_browser(archive):
    user = set_roles(actor=SHELL, name="bo", roles=["viewer"])
    url, browser = f"/sign-in/{issue_link(actor=SHELL, user=user)}/", Client()
    form = token_of(browser.get(url))
    for twin, _ in twice_at_once(browser, url, form):
        assert twin.get("/account/").status_code == 200
    assert AuditEntry.objects.filter(event=Event.SIGNED_IN).count() == 1

    stranger = Client()
    stranger.get("/sign-in/")
    assert stranger.post(url, form).status_code == 403
    Submission.objects.update(created_at=timezone.now() - dt.timedelta(minutes=1))
    assert browser.post(url, form).status_code == 403


def test_a_repeat_gets_the_message_once_and_other_input_or_a_new_page_acts_again(db):
    admin = signed_in("admin")
    form = NEW_TOKEN | token_of(admin.get("/tokens/"))
    for sent in (form, form, form | {"name": "other"}):
        admin.post("/tokens/", sent)
    assert Token.objects.count() == 2

    url, form = f"/tokens/{Token.objects.first().pk}/revoke/", token_of(admin.get("/tokens/"))
    admin.post(url, form)
    assert admin.post(url, form, follow=True).text.count("is revoked.") == 1
    assert admin.post(url, form, follow=True).text.count("is revoked.") == 1


def test_a_form_whose_first_request_has_no_result_is_not_carried_out_again(db, monkeypatch):
    admin = signed_in("admin")
    form = NEW_TOKEN | token_of(admin.get("/tokens/"))
    admin.post("/tokens/", form)
    Submission.objects.update(reply=None)  # as if its process had died after the action
    monkeypatch.setattr(submissions, "_WAIT_SECONDS", 0)
    again = admin.post("/tokens/", form)
    assert (again.status_code, Token.objects.count()) == (409, 1)
    assert "was already sent" in again.text


@pytest.mark.parametrize("ended_by", ["erasure", "roles", "time"])
def test_a_result_has_an_address_for_its_person_until_it_ends(reviews, ended_by):
    review, reviewer = reviews.pause("transfer"), signed_in("reviewer")
    reviews.pause("transfer", "other")
    form = {"review": review.pk, f"at.{review.pk}": review.checkpoint_id, "verdict": "approve"}
    form |= {"confirmed": 1, "reason": "Checked"} | token_of(reviewer.get("/account/"))
    address = reviewer.post("/reviews/bulk/", form).url
    assert all("1 of 1 decided" in reviewer.get(address).text for _ in range(2))
    assert signed_in("admin").get(address).url == "/reviews/"

    if ended_by == "erasure":
        erase_thread(actor=SHELL, thread=reviews.thread("other"), reason="Asked to")
    elif ended_by == "roles":
        set_roles(actor=SHELL, name="reviewer", roles=["reviewer", "auditor"])
    else:
        Submission.objects.update(created_at=timezone.now() - submissions.KEPT_FOR)
    assert "no longer kept" in reviewer.get(address, follow=True).text
    assert Decision.objects.count() == 1


def test_a_refusal_is_shown_on_the_forms_own_page_and_never_on_a_foreign_one(reviews):
    admin, url = signed_in("admin"), f"/threads/{reviews.pause('transfer').thread_id}/"
    for referer, shown in ((f"http://testserver{url}", True), (f"http://else.test{url}", False)):
        reply = admin.post(f"{url}reveal/", {"reason": " "}, headers={"Referer": referer})
        assert reply.status_code == 400
        assert "Say why you need" in reply.text
        assert ('id="reveal"' in reply.text, 'id="refusal"' in reply.text) == (shown, shown)
