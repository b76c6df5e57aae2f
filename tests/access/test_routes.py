"""Every route, for every role and for nobody. A route that is not listed here fails the test."""

import re
from importlib import import_module
from pkgutil import iter_modules

import pytest
from django.test import Client
from django.urls import get_resolver

from tests.access import routes
from tests.support.desks import signed_in
from timetravel.access.tokens import create_token
from timetravel.audit.actors import SHELL
from timetravel.models import Role

AREAS = [import_module(f"{routes.__name__}.{area.name}") for area in iter_modules(routes.__path__)]
PUBLIC = {path for area in AREAS for path in getattr(area, "PUBLIC", ())}
ROUTES = {path: rule for area in AREAS for path, rule in area.ROUTES.items()}


def patterns(resolver, prefix=""):
    for entry in resolver.url_patterns:
        route = prefix + str(entry.pattern)
        yield from patterns(entry, route) if hasattr(entry, "url_patterns") else [route]


def is_api(path):
    return path.startswith("api/") and path != "api/v1/docs/"


def call(client, path):
    method = getattr(client, ROUTES[path][0])
    return (
        method(f"/{path}", content_type="application/json") if is_api(path) else method(f"/{path}")
    )


def test_every_route_is_listed():
    found = {re.sub(r"<int:\w+>", "1", route) for route in patterns(get_resolver())}
    assert found == ROUTES.keys() | PUBLIC


@pytest.mark.parametrize("role", Role.values)
def test_a_role_reaches_its_routes_and_no_others(desk, role):
    desk.carry_out(desk.pause("transfer"))
    token = create_token(actor=SHELL, name=role, role=role)
    program, person = Client(headers={"Authorization": f"Bearer {token}"}), signed_in(role)
    for path, (_, allowed) in sorted(ROUTES.items(), key=lambda route: route[0] == "sign-out/"):
        status = call(program if is_api(path) else person, path).status_code
        assert (path, status == 403) == (path, role not in allowed)
        assert status != 401 and status < 500


def test_nobody_gets_past_the_sign_in(desk):
    desk.carry_out(desk.pause("transfer"))
    for path in ROUTES:
        if is_api(path):
            strangers = (
                Client(),
                Client(headers={"Authorization": "Bearer tt_wrong"}),
                signed_in("admin"),
            )
            assert [call(client, path).status_code for client in strangers] == [401] * 3
        else:
            assert call(Client(), path)["Location"].startswith("/sign-in/?next=")
    assert Client().get("/api/v1/schema/").status_code == 401
    assert Client().get("/healthz").json() == {"status": "ok"}


@pytest.mark.parametrize("roles", [(), ("viewer",), ("engineer",), ("auditor",)])
def test_only_a_reviewer_or_an_admin_can_submit_the_review_form(desk, roles):
    review = desk.pause("transfer")
    form = {"action": "resume", "checkpoint_id": review.checkpoint_id}
    assert signed_in(*roles).post(review.get_absolute_url(), form).status_code == 403
    assert desk.waiting() == [review]


def test_a_form_needs_its_csrf_token_and_pages_carry_a_strict_policy(desk):
    review, client = desk.pause("transfer"), signed_in("admin")
    client.handler.enforce_csrf_checks = True
    form = {"action": "resume", "checkpoint_id": review.checkpoint_id}
    assert client.post(review.get_absolute_url(), form).status_code == 403
    assert desk.waiting() == [review]
    policy = client.get("/threads/")["Content-Security-Policy"]
    assert "default-src 'self'" in policy and "unsafe" not in policy
