import datetime as dt

import pytest
from django.test import Client
from django.utils import timezone

from timetravel.access.masking import mask_metadata
from timetravel.access.users import first_admin_link
from timetravel.models import SignInLink

PASSWORD = "a long enough phrase"


def is_signed_in(client):
    return client.get("/threads/").status_code == 200


def test_the_first_link_works_once_and_none_is_issued_after_a_password_is_set(archive):
    link, first, second = f"/sign-in/{first_admin_link()}/", Client(), Client()
    first.get(link)
    assert second.get(link).status_code == 403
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


def test_a_link_expires_and_a_new_one_replaces_it(archive):
    old, new, client = first_admin_link(), first_admin_link(), Client()
    assert client.get(f"/sign-in/{old}/").status_code == 403
    SignInLink.objects.update(expires_at=timezone.now() - dt.timedelta(seconds=1))
    assert client.get(f"/sign-in/{new}/").status_code == 403


@pytest.mark.parametrize(
    "name", ["api_key", "OPENAI_API_KEY", "apiKey", "access_token", "password", "Authorization"]
)
def test_metadata_that_is_named_like_a_secret_is_masked(name):
    assert "hunter2" not in repr(mask_metadata({name: "hunter2", "inner": {name: "hunter2"}}))


def test_other_metadata_is_shown_less_any_password_in_a_url():
    shown = {"order_id": "A-1", "max_tokens": 5, "tokenizer": "bpe"}
    assert mask_metadata(shown) == shown
    assert "hunter2" not in mask_metadata({"db": "postgresql://app:hunter2@db/x"})["db"]
