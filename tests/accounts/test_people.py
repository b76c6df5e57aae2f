import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection
from django.test import Client

from tests.accounts.people import (
    PASSWORD,
    client_of,
    entries,
    is_signed_in,
    person,
    roles_of,
    secret_in,
    sources,
    trail_text,
)
from tests.support.archives import on_both_archives
from timetravel.accounts.permissions import actor_for
from timetravel.accounts.tokens import actor_for_token, create_token
from timetravel.accounts.users import LastAdmin, admins, find_user, set_roles
from timetravel.audit.events import SHELL


def save(client, user, held, was=()):
    return client.post(f"/people/{user.pk}/", {"action": "roles", "held": held, "was": was})


def do(client, user, action, **more):
    return client.post(f"/people/{user.pk}/", {"action": action, **more})


@on_both_archives
def test_an_admin_adds_a_person_whose_link_leads_to_choosing_a_password(archive):
    sources("bank")
    admin, newcomer = client_of(person("ada", "admin")), Client()
    for name in ("", "two words", "ADA", "a\0b", "x" * 151):
        assert admin.post("/people/", {"name": name, "role": "viewer"}).status_code == 400
    for wrong in ({"role": "boss"}, {"role": "viewer", "source": "nope"}):
        assert admin.post("/people/", {"name": "bo"} | wrong).status_code == 400
    assert find_user("bo") is None

    link = secret_in(admin.post("/people/", {"name": "bo", "role": "reviewer", "source": "bank"}))
    assert "Choose a password" in newcomer.post(link, follow=True).text
    assert link.split("/")[-2] not in trail_text()
    again = admin.post("/people/", {"name": "bo", "role": "viewer"}, follow=True)
    assert "already had an account" in again.text and 'id="secret"' not in again.text
    assert roles_of("bo") == {("reviewer", "bank"), ("viewer", None)}
    assert entries("user.changed")[1] == {
        "actor": "ada",
        "source": "bank",
        "user": "bo",
        "roles": ["reviewer"],
        "roles_before": [],
    }
    assert admin.get("/people/", {"name": "\0%"}).status_code == 200
    found = admin.get("/people/", {"name": " B "}).text
    assert ">bo</a>" in found and found.count('id="id_name"') == 1


def test_a_stale_form_keeps_another_admins_changes(db):
    (bank,) = sources("bank")
    admin, bo = client_of(person("ada", "admin")), person("bo", "viewer", "operator")
    set_roles(actor=SHELL, name="bo", roles=["viewer", "auditor"])
    save(admin, bo, [":operator", f"{bank.pk}:reviewer"], was=[":viewer", ":operator"])
    assert roles_of("bo") == {("auditor", None), ("reviewer", "bank")}


def test_the_last_admin_who_can_sign_in_stays_one(db):
    (bank,) = sources("bank")
    ada = person("ada", "admin")
    client = client_of(ada)
    person("local", "admin", source=bank)
    set_roles(actor=SHELL, name="invited", roles=["admin"])
    for refused in (save(client, ada, [":viewer"], [":admin"]), do(client, ada, "disable")):
        assert (refused.status_code, "ada is the last admin" in refused.text) == (409, True)
    assert (roles_of("ada"), is_signed_in(client)) == ({("admin", None)}, True)
    person("invited", "admin")
    assert save(client, ada, [":viewer"], [":admin"])["Location"] == "/account/"
    assert roles_of("ada") == {("viewer", None)}


@on_both_archives
def test_admins_who_all_step_down_at_once_leave_one(archive):
    names, gate = [person(name, "admin").username for name in "abcd"], threading.Barrier(4)

    def step_down(name):
        try:
            gate.wait()
            return bool(set_roles(actor=actor_for(find_user(name)), name=name, roles=[]))
        except LastAdmin:
            return False
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(step_down, names)) == [False, True, True, True]
    assert len(admins()) == 1


@pytest.mark.slow
def test_an_admin_of_one_source_raises_nobody_beyond_it(db):
    bank, shop = sources("bank", "shop")
    root, ada = person("root", "admin"), person("ada", "admin", source=bank)
    stranger, client = person("stranger", "viewer", source=shop), client_of(ada)
    assert not any(word in client.get("/people/").text for word in ("root", "stranger", "shop"))
    assert do(client, stranger, "link").status_code == 404
    for beyond in (":admin", f"{shop.pk}:viewer"):
        assert save(client, ada, [f"{bank.pk}:viewer", beyond]).status_code == 403
    for where in ("", "shop"):
        form = {"name": "ada", "role": "admin", "source": where}
        assert client.post("/people/", form).status_code == 403
    assert roles_of("ada") == {("admin", "bank")}

    # Giving somebody a role must not be a way to sign in as them, or to shut them out.
    invited = set_roles(actor=SHELL, name="invited", roles=["admin"])
    for user in (root, invited, stranger, person("colleague")):
        client.post("/people/", {"name": user.username, "role": "viewer", "source": "bank"})
        assert ("viewer", "bank") in roles_of(user.username)
        assert [do(client, user, act).status_code for act in ("link", "disable")] == [403, 403]
        assert save(client, user, [], was=[":admin"]).status_code == 403
    assert "shop" not in client.get(f"/people/{stranger.pk}/").text


def test_a_link_from_one_sources_admin_ends_when_another_gives_more_roles(db):
    (bank,) = sources("bank")
    client = client_of(person("ada", "admin", source=bank))
    form = {"role": "viewer", "source": "bank"}
    kept, raised = (secret_in(client.post("/people/", form | {"name": name})) for name in "ab")
    save(client, find_user("a"), [f"{bank.pk}:reviewer"])
    set_roles(actor=SHELL, name="b", roles=["admin"])
    assert [Client().post(link).status_code for link in (kept, raised)] == [302, 403]


def test_disabling_ends_sessions_links_and_the_password_for_good(db):
    admin, bo = client_of(person("ada", "admin")), person("bo", "admin")
    token = create_token(actor=actor_for(bo), name="his", role="admin")
    one, other, link = client_of(bo), client_of(bo), secret_in(do(admin, bo, "link"))
    do(admin, bo, "disable")
    assert (is_signed_in(one), do(admin, bo, "link").status_code) == (False, 403)
    do(admin, bo, "enable")
    assert actor_for_token(token) is None
    other.post(link)
    other.post("/sign-in/", {"username": "bo", "password": PASSWORD})
    assert not is_signed_in(other)
    other.post(secret_in(do(admin, bo, "link")))
    assert (is_signed_in(other), roles_of("bo")) == (True, {("admin", None)})


def test_more_people_and_tokens_take_no_more_queries(db, django_assert_max_num_queries):
    client, counts = client_of(person("ada", "admin")), []
    for names in ("a", "bcdef"):
        for source in sources(*names):
            person(source.name, "viewer", source=source)
            create_token(actor=SHELL, name="t", role="agent", sources=[source])
        with django_assert_max_num_queries(40) as queries:
            for path in ("/people/", "/people/1/", "/tokens/"):
                assert client.get(path).status_code == 200
        counts.append(len(queries))
    assert counts[0] == counts[1]


def test_adding_a_disabled_person_is_refused_and_gives_no_role(db):
    admin, gone = (set_roles(actor=SHELL, name=n, roles=[n]) for n in ("admin", "viewer"))
    client = client_of(admin)
    do(client, gone, "disable")
    before = roles_of("viewer")
    reply = client.post("/people/", {"name": "viewer", "role": "reviewer"}, follow=True)
    assert "which is disabled" in reply.text and "now has" not in reply.text
    assert roles_of("viewer") == before


def test_the_sign_in_page_names_a_data_folder_such_as_the_demos_but_no_whole_path(
    db, client, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIMETRAVEL_HOME", ".timetravel/demo")
    assert "TIMETRAVEL_HOME=.timetravel/demo timetravel user link" in client.get("/sign-in/").text
    monkeypatch.setenv("TIMETRAVEL_HOME", str(tmp_path))
    assert "TIMETRAVEL_HOME" not in client.get("/sign-in/").text
