"""The whole code flow, against a real OpenID Connect provider on loopback."""

import json
import threading
import uuid
from urllib.parse import parse_qs, urlsplit

import pytest
import requests
from django.test import Client
from joserfc.jwk import RSAKey
from oidc_provider_mock import run_server_in_thread
from werkzeug import Request, Response
from werkzeug.serving import make_server

from tests.accounts.people import (
    PASSWORD,
    client_of,
    entries,
    is_signed_in,
    person,
    roles_of,
    sources,
    trail_text,
)
from tests.support.servers import free_port
from timetravel import conf
from timetravel.accounts import oidc
from timetravel.accounts.actions import set_active
from timetravel.accounts.permissions import actor_for
from timetravel.accounts.tokens import actor_for_token, create_token
from timetravel.accounts.users import all_users, find_user, first_admin_link, set_roles
from timetravel.audit.events import SHELL
from timetravel.conf import OidcConfig, RoleRule, SignInConfig, read_section
from timetravel.errors import Invalid

RULES = [
    RoleRule(role="admin", group="platform"),
    RoleRule(role="reviewer", group="payments", source="bank"),
    RoleRule(role="admin", group="payments", source="not-attached"),
    RoleRule(role="viewer", email="@example.com"),
]


class Provider:
    def __init__(self, issuer):
        self.issuer, self.prefix = issuer, uuid.uuid4().hex

    def approve(self, url, subject, **claims):
        """Signs in at the provider, and gives the address to which it sends the browser back."""
        subject = self.prefix + subject
        requests.put(f"{self.issuer}/users/{subject}", json=claims).raise_for_status()
        return requests.post(url, {"sub": subject}, allow_redirects=False).headers["Location"]

    def sign_in(self, subject, client=None, start="/sso/", **claims):
        client, claims = client or Client(), {"preferred_username": subject} | claims
        return client.get(self.approve(client.get(start)["Location"], subject, **claims))


@pytest.fixture(scope="module")
def issuer():
    with pytest.MonkeyPatch.context() as patch, run_server_in_thread(require_nonce=True) as server:
        patch.setenv("NO_PROXY", "localhost,127.0.0.1")
        yield f"http://localhost:{server.server_port}"


@pytest.fixture
def change(configure):
    def apply(**settings):
        oidc = OidcConfig(**dict(conf.current().sign_in.oidc) | settings)
        configure(sign_in=SignInConfig(oidc=oidc))

    return apply


@pytest.fixture
def provider(archive, issuer, change, monkeypatch):
    monkeypatch.setenv("TIMETRAVEL_OIDC_SECRET", "hunter2")
    change(issuer=issuer, client_id="dashboard", roles=RULES)
    sources("bank")
    oidc._registered.cache_clear()
    return Provider(issuer)


def test_groups_give_roles_anew_at_each_sign_in_and_an_admins_roles_stay(provider, client):
    assert 'href="/sso/?next=/reviews/"' in client.get("/sign-in/?next=/reviews/").text
    entered = provider.sign_in("ada", client, "/sso/?next=/reviews/", groups=["payments", "x"])
    assert (entered["Location"], roles_of("ada")) == ("/reviews/", {("reviewer", "bank")})
    assert 11 * 3600 < client.session.get_expiry_age() <= 12 * 3600

    set_roles(actor=SHELL, name="ada", roles=["auditor"])
    moved = {"groups": "platform", "preferred_username": "renamed"}
    assert provider.sign_in("ada", start="/sso/?next=//x.example", **moved).url == "/threads/"
    set_roles(actor=SHELL, name="ada", roles=["operator"])
    assert roles_of("ada") == {("admin", None), ("operator", None)}
    assert first_admin_link() is None
    assert [entry["method"] for entry in entries("user.signed_in")] == ["single sign-on"] * 2
    by_rule = [e for e in entries("user.changed") if e["actor"] == "single sign-on"]
    assert {"source": "bank", "roles": [], "roles_before": ["reviewer"]} in [
        {name: entry.get(name) for name in ("source", "roles", "roles_before")} for entry in by_rule
    ]
    assert "hunter2" not in trail_text()


@pytest.mark.slow
def test_without_a_matching_rule_there_is_no_account_and_no_way_in(provider):
    for claims in (
        {"groups": ["Platform", "platform-2", {"platform": 1}]},
        {"email": "eve@example.com", "email_verified": False},
        {"email": "eve@notexample.com", "email_verified": True},
        {"email": "eve@x@example.com", "email_verified": True},
    ):
        refused = provider.sign_in("eve", **claims)
        assert (refused.status_code, "You have no role here" in refused.text) == (403, True)
    assert not all_users().exists() and len(entries("user.sign_in_failed")) == 4
    provider.sign_in("eve", email="Eve@Example.com", email_verified=True)
    assert roles_of("eve") == {("viewer", None)}
    assert (provider.sign_in("eve").status_code, roles_of("eve")) == (403, set())


@pytest.mark.parametrize(
    "overage", [{"_claim_names": {"groups": "src1"}}, {"hasgroups": True}], ids=["sources", "flag"]
)
def test_a_groups_overage_is_named_and_neither_strips_nor_lends_a_role(provider, overage):
    provider.sign_in("ada", groups=["platform"])
    token, client = (
        create_token(actor=actor_for(find_user("ada")), name="t", role="admin"),
        Client(),
    )
    refused = provider.sign_in("ada", client, **overage)
    assert (refused.status_code, "a groups overage" in refused.text) == (403, True)
    assert (roles_of("ada"), is_signed_in(client)) == ({("admin", None)}, False)
    assert actor_for_token(token)

    provider.sign_in("bo", client, email="bo@example.com", email_verified=True, **overage)
    assert "a groups overage" in client.get("/threads/").text
    assert roles_of("bo") == {("viewer", None)}

    provider.sign_in("ada", groups=[])
    assert (roles_of("ada"), actor_for_token(token)) == (set(), None)


def test_a_missing_email_verified_is_named_and_another_claim_can_stand_in(provider, change):
    provider.sign_in("ada", email="ada@example.com", email_verified=True)
    for name in ("ada", "bo"):
        refused = provider.sign_in(name, email=f"{name}@example.com", xms_edov=True)
        assert (refused.status_code, "no email_verified claim" in refused.text) == (403, True)
    assert (roles_of("ada"), find_user("bo")) == ({("viewer", None)}, None)
    change(verified_claim="xms_edov")
    assert provider.sign_in("bo", email="bo@example.com", xms_edov=True).url == "/threads/"


@pytest.fixture
def user_info(provider):
    """Sets the status and the body with which UserInfo answers from then on."""
    answers = []

    @Request.application
    def answer(request):
        status, body = answers[-1]
        return Response(body if isinstance(body, str) else json.dumps(body), status)

    server = make_server("127.0.0.1", 0, answer)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with oidc._client(conf.current().sign_in.oidc) as client:
        client.server_metadata["userinfo_endpoint"] = f"http://127.0.0.1:{server.server_port}/"
    yield lambda status, body: answers.append((status, body))
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("reply", [(401, {}), (200, "<html>"), (200, [1])])
def test_user_info_that_fails_stops_only_those_whose_roles_rest_on_it(provider, user_info, reply):
    user_info(200, {"sub": provider.prefix + "bo", "groups": ["platform"]})
    assert provider.sign_in("bo").url == "/threads/"
    user_info(*reply)
    assert provider.sign_in("ada", groups=["platform"]).url == "/threads/"
    refused = provider.sign_in("bo")
    assert (refused.status_code, "UserInfo endpoint" in refused.text) == (503, True)
    assert roles_of("ada") == roles_of("bo") == {("admin", None)}


@pytest.mark.parametrize("subject", [{"sub": "somebody-else"}, {}])
def test_user_info_about_somebody_else_gives_no_role(provider, user_info, subject):
    user_info(200, subject | {"groups": ["platform"]})
    refused = provider.sign_in("eve")
    assert (refused.status_code, "about somebody else" in refused.text) == (403, True)
    assert not all_users().exists()


def test_an_address_is_verified_only_by_the_reply_that_gave_it(provider, user_info):
    about = {"sub": provider.prefix + "eve"}
    user_info(200, about | {"email": "eve@example.com"})
    assert provider.sign_in("eve", email_verified=True).status_code == 403
    user_info(200, about | {"email": "eve@other.example", "email_verified": True})
    assert provider.sign_in("eve", email="eve@example.com").status_code == 403
    user_info(200, about | {"email": "eve@example.com", "email_verified": True})
    assert provider.sign_in("eve", email="eve@example.com", groups=[]).url == "/threads/"


def test_groups_can_be_in_a_nested_or_dotted_claim(provider, change):
    change(groups_claim="realm.roles")
    provider.sign_in("ada", realm={"roles": ["platform"]})
    provider.sign_in("bo", **{"realm.roles": ["platform"]})
    assert roles_of("ada") == roles_of("bo") == {("admin", None)}


@pytest.mark.slow
def test_a_name_opens_no_account_but_its_owner_can_connect_it(provider):
    ada = person("ada", "admin")
    refused = provider.sign_in("eve", preferred_username="Ada", groups=["payments"])
    assert (refused.status_code, "exists already" in refused.text) == (403, True)
    provider.sign_in("ada", client_of(ada), "/sso/?connect=forged")
    assert provider.sign_in("ada").status_code == 403

    client, elsewhere = client_of(ada), client_of(ada)
    start = f"/sso/?connect={client.get('/account/').text.split('?connect=')[1][:64]}"
    provider.sign_in("bo", groups=["payments"])
    provider.sign_in("bo", client, start, groups=["payments"])
    assert "belongs to another account" in client.get("/account/").text
    assert provider.sign_in("ada", client, start).url == "/account/"
    assert (is_signed_in(client), is_signed_in(elsewhere)) == (True, False)
    assert (provider.sign_in("ada").url, roles_of("ada")) == ("/threads/", {("admin", None)})
    person("ada", "admin")  # as in a project of the user's own, where the password stays
    assert Client().post("/sign-in/", {"username": "ada", "password": PASSWORD}).status_code == 403


def test_nobody_outlasts_the_provider_by_a_password_or_a_disabled_account(provider, client):
    provider.sign_in("ada", client, groups=["payments"])
    client.post("/account/", {"new_password1": PASSWORD, "new_password2": PASSWORD})
    assert not find_user("ada").has_usable_password()
    set_active(actor=SHELL, user=find_user("ada"), active=False)
    assert not is_signed_in(client)
    assert "is disabled" in provider.sign_in("ada", groups=["payments"]).text


def test_a_reply_works_once_and_only_in_the_browser_that_asked(provider):
    client, other = Client(), Client()
    asked = client.get("/sso/")["Location"]
    assert parse_qs(urlsplit(asked).query)["code_challenge_method"] == ["S256"]
    back = provider.approve(asked, "ada", groups=["platform"])
    other.get("/sso/")
    assert [visitor.get(back).status_code for visitor in (other, client)] == [403, 302]
    client.post("/sign-out/")
    for path in (back, "/sso/callback/", "/sso/callback/?error=call+555-0100&error_description=no"):
        refused = client.get(path)
        assert (refused.status_code, "555-0100" in refused.text + trail_text()) == (403, False)
    assert not is_signed_in(client)


@pytest.mark.parametrize("fault", ["nonce", "key"])
def test_an_id_token_that_does_not_check_out_is_refused(provider, fault, client):
    asked = client.get("/sso/")["Location"]
    if fault == "nonce":
        asked = asked.replace("nonce=", "nonce=x")
    else:
        with oidc._client(conf.current().sign_in.oidc) as known:
            (real,) = known.fetch_jwk_set()["keys"]
            real["n"] = RSAKey.generate_key(2048).as_dict()["n"]
    assert client.get(provider.approve(asked, "ada", groups=["platform"])).status_code == 403
    assert not all_users().exists()


def test_a_fault_in_the_set_up_is_named_and_passwords_still_work(provider, change, monkeypatch):
    def problem():
        reply = Client().get("/sso/")
        assert reply.status_code == 503
        return reply.text

    change(issuer=provider.issuer + "/")
    assert "The provider calls itself" in problem()
    change(issuer=f"http://127.0.0.1:{free_port()}")
    assert "is not answering" in problem()
    monkeypatch.delenv("TIMETRAVEL_OIDC_SECRET")
    assert "secret in TIMETRAVEL_OIDC_SECRET" in problem()
    monkeypatch.setattr(oidc, "find_spec", lambda name: None)
    assert "uv tool install &#x27;path/to/timetravel[oidc]&#x27;" in problem()
    person("ada", "viewer")
    assert Client().post("/sign-in/", {"username": "ada", "password": PASSWORD}).status_code == 302


def test_it_is_off_until_configured(db):
    assert [Client().get(path).status_code for path in ("/sso/", "/sso/callback/")] == [404, 404]
    assert "/sso/" not in Client().get("/sign-in/").text


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"issuer": "http://id.example.com"}, "issuer must be an https"),
        ({"client_id": ""}, "client_id is missing"),
        ({"roles": [{"role": "admin"}]}, r"roles\[1\].group or email must say"),
        ({"roles": [{"role": "boss", "group": "x"}]}, "role must be one of"),
        ({"roles": [{"role": "viewer", "email": "example.com"}]}, "email must be an address"),
    ],
)
def test_a_mistake_in_the_settings_is_named(table, cause):
    with pytest.raises(Invalid, match=cause):
        read_section(OidcConfig, {"issuer": "https://id.example.com", "client_id": "x"} | table)
