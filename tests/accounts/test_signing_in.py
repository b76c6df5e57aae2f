import datetime as dt

import pytest
from django.test import Client
from django.utils import timezone

from tests.accounts.people import client_of, entries, person
from timetravel.accounts.masking import masked
from timetravel.accounts.users import first_admin_link, issue_link, set_roles
from timetravel.audit.events import SHELL
from timetravel.models import SignInLink

PASSWORD = "a long enough phrase"


def is_signed_in(client):
    return client.get("/threads/").status_code == 200


def test_the_first_link_works_once_and_none_is_issued_after_a_password_is_set(db):
    link, first, second = f"/sign-in/{first_admin_link()}/", Client(), Client()
    first.post(link)
    assert (second.get(link).status_code, second.post(link).status_code) == (403, 403)
    assert (is_signed_in(first), is_signed_in(second)) == (True, False)

    first.post("/account/", {"new_password1": PASSWORD, "new_password2": PASSWORD})
    assert first_admin_link() is None
    refused = second.post("/sign-in/", {"username": "admin", "password": "a wrong guess"})
    assert b"do not match" in refused.content and b'value="admin"' in refused.content
    assert b"a wrong guess" not in refused.content
    entered = second.post(
        "/sign-in/?next=//example.org/", {"username": "admin", "password": PASSWORD}
    )
    assert (entered["Location"], is_signed_in(second)) == ("/threads/", True)
    assert b"old_password" in second.get("/account/").content


def test_previews_of_a_link_spend_nothing_get_no_session_and_lock_nobody_out(db, client):
    link, bot = f"/sign-in/{first_admin_link()}/", Client(enforce_csrf_checks=True)
    assert {fetch(link).status_code for fetch in (bot.get, bot.head) * 12} == {200}
    assert (bot.post(link).status_code, is_signed_in(bot)) == (403, False)
    assert entries("user.signed_in") == entries("user.sign_in_failed") == []
    assert "Sign in as admin" in client.get(link).text
    assert client.post(f"{link}?next=/account/")["Location"] == "/account/"
    assert is_signed_in(client)


def test_a_link_says_whose_session_it_would_replace(db):
    link = f"/sign-in/{first_admin_link()}/"
    assert "You are signed in as bo" in client_of(person("bo", "viewer")).get(link).text


def test_starting_the_server_leaves_the_link_that_an_admin_was_sent(db):
    sent = issue_link(actor=SHELL, user=set_roles(actor=SHELL, name="ada", roles=["admin"]))
    printed = first_admin_link()
    assert Client().post(f"/sign-in/{sent}/").status_code == 302
    assert Client().post(f"/sign-in/{printed}/").status_code == 403


def test_a_link_expires_and_a_new_one_replaces_it(db):
    old, new, client = first_admin_link(), first_admin_link(), Client()
    assert client.post(f"/sign-in/{old}/").status_code == 403
    SignInLink.objects.update(expires_at=timezone.now() - dt.timedelta(seconds=1))
    assert client.post(f"/sign-in/{new}/").status_code == 403


@pytest.mark.parametrize(
    "name", ["api_key", "OPENAI_API_KEY", "apiKey", "access_token", "password", "Authorization"]
)
def test_metadata_that_is_named_like_a_secret_is_masked(name):
    assert "hunter2" not in repr(masked({name: "hunter2", "inner": {name: "hunter2"}}))


def test_other_metadata_is_shown_less_any_password_in_a_url():
    shown = {"order_id": "A-1", "max_tokens": 5, "tokenizer": "bpe"}
    assert masked(shown) == shown
    assert "hunter2" not in masked({"db": "postgresql://app:hunter2@db/x"})["db"]
