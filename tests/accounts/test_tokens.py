import datetime as dt

import pytest
from django.test import Client
from django.utils import timezone

from tests.accounts.people import client_of, entries, person, secret_in, sources, trail_text
from tests.support.archives import on_both_archives
from timetravel.accounts.permissions import Permission, actor_for, may
from timetravel.accounts.tokens import (
    actor_for_token,
    create_token,
    managed_tokens,
    person_behind,
    read_expiry,
    require_push,
    revoke_tokens,
)
from timetravel.accounts.users import set_roles
from timetravel.audit.events import SHELL
from timetravel.errors import Forbidden, Invalid
from timetravel.models import LogLine, Token


def admin_of(source=None, name="ada"):
    return actor_for(set_roles(actor=SHELL, name=name, roles=["admin"], source=source))


def status(secret, path="threads/"):
    return Client(headers={"Authorization": f"Bearer {secret}"}).get(f"/api/v1/{path}").status_code


def test_a_scoped_token_ends_with_its_source_and_never_widens(db):
    bank, shop = sources("bank", "shop")
    secret = create_token(actor=SHELL, name="t", role="viewer", sources=[bank])
    actor = actor_for_token(secret)
    assert (actor.roles, actor.scoped) == (frozenset(), {("viewer", bank.pk)})
    bank.delete()
    (again,) = sources("bank")
    actor = actor_for_token(secret)
    assert not any(may(actor, Permission.VIEW, source) for source in (None, shop, again))


def test_a_token_stops_when_it_expires_or_is_revoked(db):
    later = timezone.now() + dt.timedelta(days=1)
    one, two, three = (
        create_token(actor=SHELL, name="same", role="viewer", expires_at=later) for _ in range(3)
    )
    assert [status(one), status(two), status(three)] == [200, 200, 200]
    first, second, _ = Token.objects.order_by("pk")
    assert first.last_used_at
    Token.objects.filter(pk=first.pk).update(expires_at=timezone.now())
    revoke_tokens(actor=SHELL, key=second.pk)
    assert [status(one), status(two), status(three)] == [401, 401, 200]
    with pytest.raises(Invalid, match="in the future"):
        create_token(actor=SHELL, name="old", role="viewer", expires_at=timezone.now())


def test_only_a_token_that_pushes_can_name_a_source_that_does_not_exist(db):
    sources("shop")
    with pytest.raises(Invalid, match=r"No source is named 'new'\. Known: shop"):
        create_token(actor=SHELL, name="t", role="viewer", sources=["new"])
    secret = create_token(actor=SHELL, name="t", role="agent", sources=["new"])
    require_push(actor_for_token(secret), "new")
    for other in ("shop", "newer", ""):
        with pytest.raises(Forbidden):
            require_push(actor_for_token(secret), other)
    (new,) = sources("new")
    assert actor_for_token(secret).scoped == {("agent", new.pk)}
    assert status(secret) == 403
    new.delete()
    with pytest.raises(Forbidden):
        require_push(actor_for_token(secret), "new")


@on_both_archives
def test_an_admin_of_one_source_makes_sees_and_revokes_only_its_tokens(archive):
    bank, shop = sources("bank", "shop")
    ada = admin_of(bank)
    for beyond in ([], [shop], [bank, shop], ["new"]):
        with pytest.raises(Forbidden):
            create_token(actor=ada, name="no", role="agent", sources=beyond)
        create_token(actor=SHELL, name="theirs", role="agent", sources=beyond)
    create_token(actor=SHELL, name="theirs", role="agent", sources=[bank, "new"])
    create_token(actor=ada, name="mine", role="admin", sources=[bank])
    assert [token.name for token in managed_tokens(ada)] == ["mine"]
    with pytest.raises(Invalid, match="No token in use"):
        revoke_tokens(actor=ada, name="theirs")
    assert revoke_tokens(actor=ada, name="mine") == 1


def test_a_token_stands_for_the_person_who_made_it(db):
    ada = admin_of()
    hers = actor_for_token(create_token(actor=ada, name="hers", role="admin"))
    its = actor_for_token(create_token(actor=hers, name="its", role="reviewer"))
    script = actor_for_token(create_token(actor=SHELL, name="script", role="reviewer"))
    assert [person_behind(actor) for actor in (ada, hers, its)] == [ada.key] * 3
    assert [person_behind(actor) for actor in (script, SHELL)] == ["shell", "shell"]


def test_a_token_is_made_shown_once_and_revoked_in_the_browser(db):
    sources("bank")
    ada = person("ada", "admin")
    client, form = client_of(ada), {"name": "<b>ci</b>", "role": "viewer", "expires": "30d"}
    for wrong in ({}, {"everywhere": "on", "sources": "bank"}, {"new_source": "typo"}):
        refused = client.post("/tokens/", form | wrong)
        assert (refused.status_code, "&lt;b&gt;ci" in refused.text) == (400, True)
    made = client.post("/tokens/", form | {"sources": "bank"})
    secret, token = secret_in(made), Token.objects.get()
    assert (status(secret), token.created_by) == (200, f"user:{ada.pk}")
    assert (token.expires_at - token.created_at + dt.timedelta(hours=1)).days == 30
    assert "no-store" in made["Cache-Control"] and "<b>ci" not in made.text
    assert secret not in client.get("/tokens/").text + trail_text() + str(client.cookies)

    client.post(f"/tokens/{token.pk}/revoke/")
    assert status(secret) == 401
    assert "No token is in use" in client.get("/tokens/").text
    assert "&lt;b&gt;ci" in client.get("/tokens/?ended").text
    assert entries("token.created")[0]["sources"] == ["bank"]
    assert entries("token.revoked")[0]["ids"] == [token.pk]


def test_another_sources_token_is_not_on_the_page(db):
    bank, shop = sources("bank", "shop")
    secret = create_token(actor=SHELL, name="theirs", role="viewer", sources=[shop])
    client = client_of(person("ada", "admin", source=bank))
    assert not any(word in client.get("/tokens/").text for word in ("theirs", "shop"))
    assert client.post(f"/tokens/{Token.objects.get().pk}/revoke/").status_code == 404
    form = {"name": "x", "role": "admin", "expires": "7d"}
    for beyond in ({"everywhere": "on"}, {"sources": "shop"}, {"new_source": "shop"}):
        assert client.post("/tokens/", form | beyond).status_code == 403
    assert (status(secret), Token.objects.count()) == (200, 1)


def test_an_expiry_is_a_period_a_date_or_never():
    assert read_expiry("never") is None
    assert read_expiry("2030-06-30") == dt.datetime(2030, 6, 30, 23, 59, 59, tzinfo=dt.UTC)
    assert read_expiry("2030-06-30T12:00+02:00") == dt.datetime(2030, 6, 30, 10, tzinfo=dt.UTC)
    assert round((read_expiry("12h") - timezone.now()) / dt.timedelta(hours=1)) == 12
    for wrong in ("", "90", "-1d", "soon", "2030-02-30", "9999-12-31T23:59-10:00"):
        with pytest.raises(Invalid, match="is not an expiry"):
            read_expiry(wrong)


def test_an_agent_sends_logs_to_its_own_source_only(db):
    sources("shop")
    secret = create_token(actor=SHELL, name="bot", role="agent", sources=["new"])
    client = Client(headers={"Authorization": f"Bearer {secret}"})
    for source, own in (("new", ""), ("shop", ""), ("", ""), ("new", "shop")):
        body = {"source": source, "lines": [{"time": 1.7e9, "message": "hi", "source": own}]}
        client.post("/api/v1/logs/", body, content_type="application/json")
    assert set(LogLine.objects.values_list("source_name", flat=True)) == {"new"}
