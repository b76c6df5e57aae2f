import datetime as dt
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection
from django.utils import timezone

from tests.support.api import Api
from tests.support.archives import on_both_archives
from tests.support.reviews import REVIEWER, signed_in
from timetravel.accounts.users import set_roles
from timetravel.audit.events import SHELL
from timetravel.audit.log import details_of, find_entries
from timetravel.audit.visits import record_view
from timetravel.models import Thread


@pytest.fixture
def wait(monkeypatch):
    def move_the_clock(**period):
        later = timezone.now() + dt.timedelta(**period)
        monkeypatch.setattr(timezone, "now", lambda: later)

    return move_the_clock


def entries(event):
    return [details_of(entry) for entry in find_entries(event=event).reverse()]


def poll(client, thread, stamp):
    headers = {"HX-Request": "true", "Timetravel-Seen": stamp}
    return client.get(thread.get_absolute_url(), headers=headers)


def stamp_in(page):
    return re.search(r'"Timetravel-Seen": "([^"]+)"', page.text)[1]


@pytest.mark.slow
def test_revealing_takes_a_reason_covers_one_thread_and_ends_by_itself(thread, wait):
    admin, url = signed_in("admin"), thread.get_absolute_url()
    assert admin.post(f"{url}reveal/", {"reason": " "}).status_code == 400
    assert "HUSH" not in admin.get(f"{url}?tab=state").text

    page = admin.post(f"{url}reveal/?tab=state", {"reason": "CASE-9"}, follow=True)
    for secret in ("HUSHrotated", "HUSHvault2", "HUSHssn2", "HUSHCARD-4"):
        assert secret in page.text
    for tab, secret in {"conversation": "HUSHargument", "logs": "HUSHCARD-10"}.items():
        assert secret in admin.get(url, {"tab": tab}).text
    (entry,) = entries("thread.unmasked")
    assert (entry["actor"], entry["reason"], entry["thread_id"]) == ("admin", "CASE-9", "paused")

    assert "HUSH" not in admin.get(Thread.objects.get(thread_id="failed").get_absolute_url()).text
    assert "HUSH" not in signed_in("admin").get(url).text  # another session of the same person
    assert poll(admin, thread, stamp_in(page)).status_code == 204
    wait(seconds=301)
    again = poll(admin, thread, stamp_in(page))
    assert again.status_code == 200
    assert "HUSH" not in again.text


@pytest.mark.slow
def test_revealing_ends_when_asked_or_with_the_role(thread):
    admin, url = signed_in("admin", "viewer"), thread.get_absolute_url()
    signed_in("admin")
    assert "HUSH" in admin.post(f"{url}reveal/", {"reason": "a"}, follow=True).text
    assert "HUSH" not in admin.post(f"{url}reveal/", {"end": ""}, follow=True).text
    assert "HUSH" in admin.post(f"{url}reveal/", {"reason": "b"}, follow=True).text
    set_roles(actor=SHELL, name="admin-viewer", roles=["viewer"])
    assert "HUSH" not in admin.get(url).text


def test_the_configuration_says_who_may_reveal(thread, rules):
    route, body = f"threads/{thread.pk}/reveal/", {"reason": "An audit"}
    assert Api("auditor").post(route, body)[0] == 403
    rules(reveal_roles=["auditor"])
    assert Api().post(route, body) == (
        403,
        {"detail": "To reveal masked values you need the role auditor."},
    )
    assert "Reveal masked" not in signed_in("admin").get(thread.get_absolute_url()).text
    auditor = Api("auditor")
    assert auditor.post(route, {})[0] == 400
    assert entries("thread.unmasked") == []
    state = auditor.post(route, body)[1]
    assert (state["values"]["vault"], state["metadata"]["api_key"]) == ("HUSHvault2", "HUSHconfig")
    assert [entry["checkpoint_id"] for entry in entries("thread.unmasked")] == [thread.head_id]
    assert "HUSH" not in repr(auditor.get(f"threads/{thread.pk}/state/"))


@pytest.mark.slow
def test_a_visit_is_recorded_once_however_much_is_read(thread, wait):
    viewer, api, url = signed_in("viewer"), Api("viewer"), thread.get_absolute_url()
    viewer.get("/threads/")
    assert entries("thread.viewed") == []
    for tab in ("changes", "state"):
        viewer.get(url, {"tab": tab})
        api.get(f"threads/{thread.pk}/state/")
    wait(hours=2)
    assert poll(viewer, thread, "outdated").status_code == 200
    assert [entry["via"] for entry in entries("thread.viewed")] == ["page", "api"]
    viewer.get(url)
    poll(signed_in("auditor"), thread, "a request that only says that it is a poll")
    assert [entry["actor"] for entry in entries("thread.viewed")][2:] == ["viewer", "auditor"]


@on_both_archives
def test_requests_that_arrive_together_are_one_visit(thread):
    def view(_):
        try:
            record_view(actor=REVIEWER, thread=thread, via="api")
        finally:
            connection.close()

    assert thread.source.name == "bank"
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(view, range(6)))
    assert len(entries("thread.viewed")) == 1
