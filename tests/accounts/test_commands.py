import io

import pytest
from django.core.management import CommandError, call_command
from django.test import Client

from tests.accounts.people import PASSWORD, person, roles_of, sources
from timetravel import conf
from timetravel.accounts.tokens import actor_for_token
from timetravel.accounts.users import find_user
from timetravel.conf import SignInConfig
from timetravel.models import Token


def run(line):
    output = io.StringIO()
    call_command(*line.split(), stdout=output)
    return output.getvalue().strip()


def test_people_get_and_lose_roles_by_source(db, configure, monkeypatch, tmp_path):
    sources("bank", "shop")
    monkeypatch.delenv("TIMETRAVEL_BASE_URL", raising=False)
    monkeypatch.setenv("TIMETRAVEL_HOME", str(tmp_path))
    assert run("user add bo --role viewer").startswith("http://127.0.0.1:8000/sign-in/")
    conf.remember_address("http://127.0.0.1:8123")
    assert run("user link bo").startswith("http://127.0.0.1:8123/sign-in/")
    monkeypatch.setenv("TIMETRAVEL_BASE_URL", "https://env.example.com")
    assert run("user link bo").startswith("https://env.example.com/sign-in/")
    configure(base_url="https://tt.example.com/")
    link = run("user add bo --role reviewer --role operator --source bank --source shop")
    assert link.startswith("https://tt.example.com/sign-in/")
    assert run("user link bo --url http://other/").startswith("http://other/sign-in/")
    held = "viewer on all sources; reviewer, operator on bank"
    assert run("user remove bo --source shop") == f"bo still has: {held}."
    assert run("user list").splitlines()[1] == f"bo    no password yet  {held}"
    assert (run("user disable bo"), find_user("bo").is_active) == ("bo is disabled.", False)
    assert (run("user enable bo"), find_user("bo").is_active) == ("bo is enabled.", True)
    assert (run("user remove bo"), roles_of("bo")) == ("bo has no roles now.", set())


@pytest.mark.parametrize("change", ["add ada --role viewer", "remove ada", "disable ada"])
def test_the_shell_may_remove_the_last_admin_and_is_told_so(db, change, capsys):
    person("ada", "admin")
    run(f"user {change}")
    assert "That was the last admin" in capsys.readouterr().err
    assert "password  admin on all sources" not in run("user list")


def test_a_lock_is_lifted(db, configure):
    configure(sign_in=SignInConfig(attempts=1))
    for name in ("ada", "bo"):
        person(name, "viewer")
        Client().post("/sign-in/", {"username": name.upper(), "password": "wrong"})
    assert (run("user unlock ada"), run("user unlock")) == ("Lifted 1.", "Lifted 1.")
    assert Client().post("/sign-in/", {"username": "bo", "password": PASSWORD}).status_code == 302


def test_a_token_is_rotated_under_one_name(db):
    old = run("token create bot --role agent --source new --expires 2099-06-30")
    new = run("token create bot --role agent")
    assert run("token revoke --id 1") == "Revoked 1."
    assert [line.split() for line in run("token list").splitlines()[1:]] == [
        ["1", "bot", "agent", "new", "revoked", "2099-06-30", "23:59", "never"],
        ["2", "bot", "agent", "all", "active", "never", "never"],
    ]
    assert (actor_for_token(old), actor_for_token(new).roles) == (None, {"agent"})
    assert (run("token revoke bot"), actor_for_token(new)) == ("Revoked 1.", None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("user add", "needs a NAME"),
        ("user add bo", "needs a --role"),
        ("user add bo --role viewer --source nope", "No source is named 'nope'"),
        ("user disable bo", "No user is named 'bo'"),
        ("user disable bo --source bank", "take --source"),
        ("token create t --role viewer --source nope", "No source is named 'nope'"),
        ("token create t --role viewer --expires 2001-01-01", "in the future"),
        ("token create t --role viewer --expires soon", "'soon' is not an expiry"),
        ("token revoke", "either NAME or --id"),
        ("token revoke t --source bank", "Only token create"),
        ("token revoke --id 99999999999999999999", "No token in use has the ID"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(db, line, cause):
    with pytest.raises(CommandError, match=cause):
        run(line)
    assert not find_user("bo") and not Token.objects.exists()
