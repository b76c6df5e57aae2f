"""A person's tokens and links end with their access."""

import io

import pytest
from django.core.management import call_command
from django.test import Client

from tests.accounts.people import client_of, entries, person, sources
from tests.support.archives import on_both_archives
from timetravel.accounts.actions import remove_roles, set_active
from timetravel.accounts.permissions import actor_for
from timetravel.accounts.tokens import actor_for_token, create_token
from timetravel.accounts.users import all_users, issue_link, set_roles
from timetravel.audit.events import SHELL
from timetravel.models import Token


def works(token):
    reply = Client().get("/api/v1/threads/", headers={"Authorization": f"Bearer {token}"})
    return {200: True, 401: False}[reply.status_code]


def opens(link):
    return Client().get(f"/sign-in/{link}/").status_code == 200


LEAVING = {
    "disabled": lambda user: set_active(actor=SHELL, user=user, active=False),
    "removed": lambda user: remove_roles(actor=SHELL, user=user),
    "demoted": lambda user: set_roles(actor=SHELL, name=user.username, roles=["reviewer"]),
}


@on_both_archives
@pytest.mark.parametrize("how", LEAVING)
def test_what_a_leaver_made_ends_and_does_not_come_back_with_them(archive, how):
    boss, leaver = person("boss", "admin"), person("leaver", "admin")
    token = create_token(actor=actor_for(leaver), name="mine", role="admin")
    child = create_token(actor=actor_for_token(token), name="its", role="reviewer")
    kept = [create_token(actor=by, name="kept", role="viewer") for by in (actor_for(boss), SHELL)]
    link = issue_link(actor=actor_for(leaver), user=boss)
    assert works(token) and works(child) and opens(link)

    LEAVING[how](leaver)
    set_active(actor=SHELL, user=leaver, active=True)
    set_roles(actor=SHELL, name="leaver", roles=["admin"])
    assert (works(token), works(child), opens(link)) == (False, False, False)
    assert all(map(works, kept))
    assert [(entry["name"], entry["reason"]) for entry in entries("token.revoked")] == [
        ("mine", "Its maker, leaver, no longer has that access."),
        ("its", "Its maker, mine, no longer has that access."),
    ]


def test_a_persons_own_link_ends_with_their_last_role(db):
    bo = person("bo", "viewer", "reviewer")
    link = issue_link(actor=SHELL, user=bo)
    set_roles(actor=SHELL, name="bo", roles=["viewer"])
    assert opens(link)
    remove_roles(actor=SHELL, user=bo)
    assert not opens(link)


def test_narrowing_an_admin_to_one_source_ends_only_the_tokens_that_reach_further(db):
    bank, shop = sources("bank", "shop")
    boss, bo = client_of(person("boss", "admin")), person("bo", "admin")
    tokens = [
        create_token(actor=actor_for(bo), name=name, role="viewer", sources=reach)
        for name, reach in {"near": [bank], "both": [bank, shop], "all": []}.items()
    ]
    assert "revokes the tokens that bo made" in boss.get(f"/people/{bo.pk}/").text
    form = {"action": "roles", "was": [":admin"], "held": [f"{bank.pk}:admin"]}
    assert "are revoked: both, all." in boss.post(f"/people/{bo.pk}/", form, follow=True).text
    assert list(map(works, tokens)) == [True, False, False]


@pytest.mark.parametrize("change", [{"is_active": False}, {"is_superuser": False}, None])
def test_a_change_that_a_django_project_makes_by_itself_ends_them_too(db, change):
    root = all_users().create(username="root", is_superuser=True)
    token = create_token(actor=actor_for(root), name="mine", role="admin")
    link = issue_link(actor=actor_for(root), user=person("bo", "admin"))
    if change:
        all_users().filter(pk=root.pk).update(**change)
    else:
        root.delete()
    assert (works(token), opens(link), Token.objects.get().state) == (False, False, "revoked")


@pytest.mark.parametrize("command", ["disable bo", "remove bo", "link bo --revoke-tokens"])
def test_the_command_names_the_tokens_that_it_ended(db, command):
    person("boss", "admin")
    token = create_token(actor=actor_for(person("bo", "admin")), name="nightly", role="admin")
    call_command("user", *command.split(), stdout=io.StringIO(), stderr=(said := io.StringIO()))
    assert said.getvalue() == "These tokens that they made are revoked: nightly.\n"
    assert not works(token)
