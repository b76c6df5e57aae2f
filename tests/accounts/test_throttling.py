import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection
from django.test import Client, RequestFactory
from django.utils import timezone

from tests.accounts.people import PASSWORD, client_of, entries, person, sources, trail_text
from tests.support.archives import on_both_archives
from timetravel.accounts import throttle
from timetravel.accounts.users import issue_link
from timetravel.accounts.views.sign_in import address_of
from timetravel.audit.events import SHELL
from timetravel.conf import SignInConfig
from timetravel.models.accounts import SignInCount, TrailQuota

HERE, THERE = "192.0.2.1", "192.0.2.2"


def attempt(name="ada", password="a wrong guess", address=HERE):
    form = {"username": name, "password": password}
    return Client(REMOTE_ADDR=address).post("/sign-in/", form).status_code


@on_both_archives
def test_five_failures_lock_a_name_at_one_address_for_a_while(archive):
    person("ada", "viewer")
    spellings = ("ada", " ada", "ADA", "\uff41da", "ada")
    assert [attempt(name) for name in spellings] == [200] * 5
    locked = Client(REMOTE_ADDR=HERE).post("/sign-in/", {"username": "ada", "password": PASSWORD})
    assert (locked.status_code, "in 15 minutes" in locked.text) == (429, True)
    assert 0 < int(locked["Retry-After"]) <= 900
    assert attempt(password=PASSWORD, address=THERE) == 302
    assert [attempt("nobody") for _ in range(6)] == [200] * 5 + [429]
    assert [attempt(name) for name in ("", "a\0b", "x" * 5000)] == [200] * 3
    assert [lock.get("user") for lock in entries("user.sign_in_locked")] == ["ada", None]
    SignInCount.objects.update(ends_at=timezone.now())
    assert attempt(password=PASSWORD) == 302


def test_an_address_and_a_name_each_have_a_wider_limit(db, configure):
    configure(sign_in=SignInConfig(attempts_per_address=3, attempts_per_name=3))
    ada, _ = person("ada", "viewer"), person("bo", "viewer")
    for name in "xyz":
        assert (attempt("bo", PASSWORD), attempt(name)) == (302, 200)
    assert attempt("bo", PASSWORD) == 429
    assert [attempt(address=f"198.51.100.{n}") for n in range(4)] == [200, 200, 200, 429]
    link = f"/sign-in/{issue_link(actor=SHELL, user=ada)}/"
    assert Client(REMOTE_ADDR=HERE).post(link).status_code == 302


def test_signing_in_forgives_ones_own_slips(db):
    person("ada", "viewer")
    for _ in range(2):
        assert [*(attempt() for _ in range(4)), attempt(password=PASSWORD)] == [200] * 4 + [302]
    assert not throttle.locks()


@on_both_archives
def test_guesses_sent_all_at_once_get_no_more_tries(archive):
    person("ada", "viewer")
    gate = threading.Barrier(10)

    def guess(_):
        try:
            gate.wait()
            return attempt()
        finally:
            connection.close()

    with ThreadPoolExecutor(10) as pool:
        assert sorted(pool.map(guess, range(10))) == [200] * 5 + [429] * 5
    assert len(entries("user.sign_in_locked")) == 1


def test_guessing_links_is_throttled_and_a_refused_link_is_not_spent(db, configure):
    configure(sign_in=SignInConfig(attempts_per_address=2))
    link = f"/sign-in/{issue_link(actor=SHELL, user=person('ada', 'viewer'))}/"
    paths = ("/sign-in/guess-1/", "/sign-in/guess-2/", link)
    assert [Client().get(path).status_code for path in paths] == [403, 403, 429]
    assert Client(REMOTE_ADDR=THERE).post(link).status_code == 302
    assert "guess" not in trail_text()


def test_guessing_the_old_password_from_a_session_is_throttled(db):
    client = client_of(person("ada", "viewer"))
    form = {"new_password1": "another phrase", "new_password2": "another phrase"}
    for old in [*"abcde", PASSWORD]:
        reply = client.post("/account/", form | {"old_password": old})
    assert "Too many failed attempts" in reply.text
    assert attempt(password=PASSWORD, address=THERE) == 302


def test_an_admin_of_all_sources_sees_and_lifts_a_lock(db, configure):
    configure(sign_in=SignInConfig(attempts=1))
    person("ada", "viewer")
    admin = client_of(person("root", "admin"))
    local = client_of(person("local", "admin", source=sources("bank")[0]))
    assert (attempt(), attempt(password=PASSWORD)) == (200, 429)
    lift = f"/people/locks/{throttle.locks().get().pk}/lift/"
    assert HERE in admin.get("/people/").text and HERE not in local.get("/people/").text
    assert (local.post(lift).status_code, admin.post(lift).status_code) == (403, 302)
    assert attempt(password=PASSWORD) == 302
    assert entries("user.sign_in_unlocked")[0]["user"] == "ada"


def test_the_trail_holds_no_secret_and_a_stranger_cannot_flood_it(db, monkeypatch):
    monkeypatch.setattr(throttle, "ENTRIES_AN_HOUR", 3)
    person("ada", "viewer")
    for number in range(10):
        attempt("hunter2-typed-as-a-name", address=f"198.51.100.{number}")
    attempt("ada", "hunter2")
    *noise, aimed = entries("user.sign_in_failed")
    assert (len(noise), "only_counted_until" in noise[-1]) == (3, True)
    assert aimed == {"actor": "Somebody", "method": "password", "address": HERE, "user": "ada"}
    TrailQuota.objects.update(ends_at=timezone.now())
    attempt("other")
    assert entries("user.sign_in_failed")[-1]["earlier_ones_left_out"] == 7
    assert "hunter2" not in trail_text() + repr(list(SignInCount.objects.values()))


def test_signing_in_and_out_are_recorded(db):
    person("ada", "viewer")
    client = Client(REMOTE_ADDR=HERE)
    client.post("/sign-in/", {"username": "ada", "password": PASSWORD})
    client.post("/sign-out/")
    assert entries("user.signed_in") == [{"actor": "ada", "method": "password", "address": HERE}]
    assert entries("user.signed_out") == [{"actor": "ada"}]


@pytest.mark.parametrize(
    ("proxies", "header", "address"),
    [
        ("", "198.51.100.9", HERE),
        ("1", "forged, 198.51.100.9", "198.51.100.9"),
        ("2", "203.0.113.1, 198.51.100.9:5050, 10.0.0.1", "198.51.100.9"),
        ("2", "198.51.100.9", HERE),
        ("1", "<script>", HERE),
        ("1", "[2001:db8::7]:443", "2001:db8::/64"),
        ("1", "::ffff:198.51.100.9", "198.51.100.9"),
    ],
)
def test_only_the_operators_proxies_say_who_is_calling(monkeypatch, proxies, header, address):
    monkeypatch.setenv("TIMETRAVEL_PROXIES", proxies)
    request = RequestFactory().get("/", REMOTE_ADDR=HERE, headers={"X-Forwarded-For": header})
    assert address_of(request) == address
