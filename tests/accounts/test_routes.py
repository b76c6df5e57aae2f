"""Every route, for every role and for nobody. A route that is not listed here fails the test.

Two sources, `alpha` and `beta`, hold the same kinds of rows, with a secret planted in each.
"""

import html
import json
import re
import threading
from contextlib import ExitStack
from importlib import import_module
from pkgutil import iter_modules
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote_plus, urljoin, urlsplit

import pytest
from django.db import transaction
from django.test import Client
from django.urls import get_resolver, resolve
from django.utils import timezone

from tests.accounts import routes
from tests.accounts.callers import Caller, is_api
from tests.accounts.masking import planted
from tests.accounts.sides import Side
from tests.support.apps import Application
from tests.support.archives import sqlite_archive
from timetravel import conf
from timetravel.conf import MaskingConfig
from timetravel.models import AuditEntry, Role, Submission

AREAS = [import_module(f"{routes.__name__}.{area.name}") for area in iter_modules(routes.__path__)]
PUBLIC = {path for area in AREAS for path in getattr(area, "PUBLIC", ())}
ROUTES = {path: rule for area in AREAS for path, rule in area.ROUTES.items()}
READS = [route for route, (method, _) in ROUTES.items() if method == "get"]
PUSHES = ("api/v1/push/", "api/v1/logs/")
METHODS = ("get", "post", "patch", "delete")
# The trail and the feed are each numbered in one sequence, as the keys of rows are.
VARYING = re.compile(r'"\w{64}"|value="\w{32}"|"cursor":\d+')
# They change nothing, or are downloads, each of which is recorded.
REPEATABLE = {
    "reviews/1/preview/",
    "threads/1/fork/preview/",
    "threads/1/operate/preview/",
    "threads/1/evidence/report/",
    "threads/1/evidence/bundle/",
    "audit/export/",
    "suites/1/export/",
}
COUNTERS = ("audit/head/", "api/v1/audit/head/")


def patterns(resolver, prefix=""):
    for entry in resolver.url_patterns:
        route = prefix + str(entry.pattern)
        yield from patterns(entry, route) if hasattr(entry, "url_patterns") else [route]


def requests(side, among=ROUTES):
    for route in among:
        for path in side.paths(route):
            for data in side.inputs(route):
                yield route, ROUTES[route][0], path, data


def everything_read(caller, side, now):
    """Less what differs from one request to the next."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timezone, "now", lambda: now)
        lists = [route for route in READS if "/1/" not in route or route.endswith("/findings/")]
        return {
            f"{path} {data}": VARYING.sub("", caller.call("get", path, data).text)
            for route, _, path, data in requests(side, lists)
            if route not in COUNTERS
        }


@pytest.fixture(scope="module")
def world(sqlite_template, tmp_path_factory, host):
    config = conf.Config(masking=MaskingConfig(fields=planted.FIELDS, patterns=planted.PATTERNS))
    with ExitStack() as stack:
        stack.enter_context(sqlite_archive(sqlite_template, tmp_path_factory.mktemp("archive")))
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(conf, "current", lambda: config)

        def side(name, owner):
            folder = tmp_path_factory.mktemp(name)
            app = stack.enter_context(Application(str(folder / "store.sqlite"), folder))
            return Side(name, owner, app, host, threading.Event())

        alpha = side("alpha", "Annika")
        roles = sorted(Role.values, key=lambda role: role != "admin")
        insider, now = Caller.holding(*roles, source=alpha.source), timezone.now()
        alone = everything_read(insider, alpha, now)
        yield SimpleNamespace(
            alpha=alpha,
            beta=side("beta", "Bertha"),
            insider=insider,
            beside=everything_read(insider, alpha, now),
            alone=alone,
            holder={role: Caller.holding(role) for role in Role.values},
        )


def without_what_is_handed_over(text):
    """An application that is to carry a decision out needs its real values."""
    body = json.JSONDecoder().raw_decode(text)[0] | {"job": None}
    for event in body.get("results", ()):
        if event["type"] == "decision.handed_over":
            event["data"]["decision"] |= dict.fromkeys(("answer", "edits", "argument_edits"))
    return json.dumps(body)


def listed(faults):
    return "\n".join(map(str, faults))


def traces(text, pattern):
    found = re.search(pattern, text, re.I)
    return [text[max(0, found.start() - 40) : found.end() + 20]] if found else []


def test_every_route_is_listed():
    keyed = (re.sub(r"<int:\w+>", "1", route) for route in patterns(get_resolver()))
    found = {route.replace("<path:name>", "vault") for route in keyed}
    assert found == ROUTES.keys() | PUBLIC


@pytest.mark.parametrize("role", Role.values)
@pytest.mark.slow
def test_a_role_reaches_its_routes_and_no_others(world, role):
    wrong = []
    for route, (method, allowed) in ROUTES.items():
        path, data = world.alpha.paths(route)[0], world.alpha.inputs(route)[0]
        status = world.holder[role].call(method, path, data).status
        fine = {200, 204, 302} if method == "get" else {200, 201, 202, 204, 302, 400, 409}
        if status not in (fine if role in allowed else {403}):
            wrong.append((route, status))
    assert not wrong, listed(wrong)


@pytest.mark.slow
def test_a_viewer_can_change_nothing(world):
    done, viewer = [], world.holder["viewer"]
    for route in ROUTES.keys() - {"sign-out/", "account/"}:
        path, data = world.alpha.paths(route)[0], world.alpha.inputs(route)[0]
        replies = {method: viewer.call(method, path, data) for method in METHODS[1:]}
        done += [(m, route, r.status) for m, r in replies.items() if r.status not in (403, 405)]
    assert not done, listed(done)


@pytest.mark.slow
def test_nobody_gets_past_the_sign_in(world):
    strangers = Caller(), Caller(token="tt_wrong"), Caller(session=world.holder["admin"].session)
    for route, (method, _) in ROUTES.items():
        path = world.alpha.paths(route)[0]
        if is_api(path):
            assert [each.call(method, path).status for each in strangers] == [401] * 3, route
        else:
            assert strangers[0].call(method, path).location.startswith("/sign-in/?next="), route
    assert Client().get("/api/v1/schema/").status_code == 401
    assert Client().get("/healthz").json() == {"status": "ok"}


@pytest.mark.slow
def test_a_row_of_another_source_is_like_one_that_does_not_exist(world):
    told = []
    for route in ROUTES:
        paths = world.beta.paths(route)
        for method in METHODS if paths != [route] else ():
            absent = world.insider.call(method, route.replace("/1/", "/999999/")).status
            if absent == 405 or (method, absent) == ("get", 302):  # it does not take the method
                continue
            statuses = {absent, *(world.insider.call(method, path).status for path in paths)}
            if statuses != {404}:
                told.append((method, route, statuses))
    assert not told, listed(told)


@pytest.mark.slow
def test_no_query_or_body_reaches_another_source(world):
    told = []
    unkeyed = [route for route in ROUTES if "/1/" not in route]
    for route, method, path, data in requests(world.beta, unkeyed):
        reply = world.insider.call(method, path, data)
        typed = [value for value in data.values() if isinstance(value, str)]
        for sent in [*typed, *(value.partition("=")[2] for value in typed)]:
            reply.text = reply.text.replace(sent, "").replace(quote_plus(sent), "")
        if (found := traces(reply.text, "beta|bertha")) or world.beta.source.pk in reply.changed:
            told.append((route, data, found))
    assert not told, listed(told)
    for method, path, data in (request[1:] for request in requests(world.beta, PUSHES)):
        assert world.insider.call(method, path, data).status in (400, 403)


@pytest.mark.slow
def test_no_list_or_count_changes_when_another_source_is_added(world):
    assert "Annika" in world.alone["threads/ {}"]
    differing = {
        asked: sorted(set(text.split()) ^ set(world.beside[asked].split()))[:6]
        for asked, text in world.alone.items()
        if text != world.beside[asked]
    }
    assert not differing, listed(differing.items())


@pytest.mark.slow
def test_a_role_on_one_source_adds_nothing_to_a_weaker_role_on_another(world):
    mixed = Caller.holding("admin", source=world.beta.source, besides="viewer")
    done = [
        (route, status)
        for route, (method, allowed) in ROUTES.items()
        if "viewer" not in allowed and (path := world.alpha.paths(route)[0]) != route
        if not is_api(route)
        if (status := mixed.call(method, path, world.alpha.inputs(route)[0]).status)
        not in (403, 404)
    ]
    assert not done, listed(done)


@pytest.mark.slow
def test_a_planted_secret_is_in_no_response(world):
    leaks = []
    for route, method, path, data in requests(world.alpha):
        text = world.holder["admin"].call(method, path, data).text
        if route.startswith("api/v1/feed/"):
            text = without_what_is_handed_over(text)
        leaks += [(path, data, found) for found in traces(text, "HUSH")]
    assert not leaks, listed(leaks)


@pytest.mark.slow
def test_no_link_leads_to_a_secret_or_to_another_source(world):
    """Of links that differ only in their key, checkpoint or field, one is followed."""
    waiting, seen, leaks = [("/threads/", "")], set(), []
    while waiting:
        address, origin = waiting.pop()
        url = urlsplit(address)
        query = parse_qsl(url.query, keep_blank_values=True)
        variant = frozenset(pair for pair in query if pair[0] in ("tab", "view", "action"))
        kind = re.sub(r"\d+", "1", url.path) if variant else url.path, variant
        if kind in seen or url.netloc or url.path.startswith(("/static/", "/api/")):
            continue
        seen.add(kind)
        reply = world.insider.call("get", f"{url.path[1:]}?{url.query}")
        if (found := traces(reply.text, "HUSH|beta|bertha")) or reply.status >= 404:
            leaks.append((origin, address, reply.status, found))
        links = re.findall(r'(?:href|hx-get)="([^"]+)"', reply.text)
        found = map(html.unescape, (*links, reply.location))
        waiting += [(urljoin(url.path, link), url.path) for link in found]
    assert not leaks, listed(leaks)
    assert len(seen) > 60


@pytest.mark.parametrize("role", ["viewer", "engineer", "operator", "auditor"])
@pytest.mark.slow
def test_only_a_reviewer_or_an_admin_can_submit_the_review_form(world, role):
    form = {"action": "resume", "checkpoint_id": world.alpha.threads["paused"].head_id}
    reply = world.holder[role].call("post", world.alpha.paths("reviews/1/")[0], form)
    assert (reply.status, reply.changed) == (403, set())


@pytest.mark.slow
def test_a_form_needs_its_csrf_token_and_pages_carry_a_strict_policy(world):
    admin = Caller(world.holder["admin"].session)
    admin.client.handler.enforce_csrf_checks = True
    for route in (route for route in ROUTES if not is_api(route)):
        assert admin.call("post", world.alpha.paths(route)[0]).status in (403, 405), route
    policy = admin.client.get("/threads/")["Content-Security-Policy"]
    assert "default-src 'self'" in policy and "unsafe" not in policy


def form_routes(world):
    """Each page that takes a POST, with a path and its inputs. A view without `page` fails here."""
    for route in (route for route in ROUTES if not is_api(route)):
        path = "/" + world.alpha.paths(route)[0]
        if "POST" in resolve(path).func.page_methods:
            yield route, path, world.alpha.inputs(route)[-1]


@pytest.mark.slow
def test_every_form_acts_once_and_its_result_can_be_reloaded(world):
    accepted, token = set(), "t" * 64
    for route, path, data in form_routes(world):
        assert resolve(path).func.acts_once == (route not in REPEATABLE), route
        if route in REPEATABLE or route == "sign-out/":
            continue
        admin, form = world.holder["admin"].browser(), data | {"csrfmiddlewaretoken": token}
        with transaction.atomic():
            first = admin.post(path, form)
            entries, second = AuditEntry.objects.count(), admin.post(path, form)
            assert AuditEntry.objects.count() == entries, route
            assert second.status_code == first.status_code, route
            assert Submission.objects.count() == (first.status_code < 400), route
            if first.status_code < 400:
                accepted.add(route)
                assert second.url == first.url, route
                assert admin.get(first.url, follow=True).status_code == 200, route
            else:
                assert re.search(r'data-reload-address="/', first.text), route
            transaction.set_rollback(True)
    assert {"reviews/bulk/", "retention/erase/", "reviews/1/team/", "audit/verify/"} < accepted


@pytest.mark.slow
def test_no_forms_address_is_a_dead_end(world):
    came_from = {"Referer": "http://testserver/account/"}
    for route, path, data in form_routes(world):
        with transaction.atomic():
            if "GET" not in resolve(path).func.page_methods:
                got = world.holder["admin"].browser().get(path, {"action": "edit"}, follow=True)
                assert (got.status_code, bool(got.redirect_chain)) == (200, True), route
            entries = AuditEntry.objects.count()
            stale = world.holder["admin"].browser(enforce_csrf_checks=True)
            refused = stale.post(path, data, headers=came_from)
            assert refused.status_code == 403, route
            assert "The form was out of date" in refused.text.partition('id="refusal"')[2], route
            assert Client().post(path, data, headers=came_from).url == "/sign-in/?next=/account/"
            assert AuditEntry.objects.count() == entries, route
            transaction.set_rollback(True)
