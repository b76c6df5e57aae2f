"""A source that cannot be read shows at once: in health, and on the pages of its threads."""

import datetime as dt
import os
import re
from pathlib import Path

import pytest
from django.urls import reverse
from django.utils import timezone

from tests.archive.reading import ingest, thread
from tests.monitoring.health.support import checked, program, scrape
from tests.support.apps import on_both_stores
from tests.support.reviews import signed_in
from timetravel.audit.events import SHELL
from timetravel.errors import SourceError
from timetravel.models import Source
from timetravel.sources.actions import change_source
from timetravel.sources.sync import sync_source

GREEN = "No threshold is crossed."


@pytest.fixture
def source(archive, app):
    app.start("form")
    return ingest(app.address, name="bank")


def fail(source):
    with pytest.raises(SourceError):
        sync_source(source)


def spoil(app, source):
    """Returns what mends the store."""
    app.close()
    path = Path(app.address)
    intact = path.read_bytes()
    path.write_bytes(b"not a database " * 100)
    fail(source)
    return lambda: path.write_bytes(intact)


def pause(source, paused=True):
    change_source(actor=SHELL, source=source, paused=paused)


def text_of(path, role="viewer"):
    return " ".join(signed_in(role).get(path).text.split())


def test_health_says_at_once_that_a_source_cannot_be_read_and_pausing_changes_nothing(app, source):
    assert (GREEN in text_of("/health/"), checked("failing_sources").state) == (True, "met")
    mend, client = spoil(app, source), program()
    for paused in (False, True):
        pause(source, paused)
        page = text_of("/health/")
        assert ("The source bank cannot be read." in page, GREEN in page) == (True, False)
        assert app.address not in page
        crossed = client.get("/api/v1/health/").json()["crossed"]
        assert crossed == [{"source": "bank", "name": "failing_sources"}]
        assert scrape(client)["source_failing", "bank"] == 1
    mend()
    pause(source, False)
    sync_source(source)
    assert (GREEN in text_of("/health/"), scrape(client)["source_failing", "bank"]) == (True, 0)


def test_the_lag_of_a_broken_source_does_not_recover_when_it_is_paused(app, source):
    spoil(app, source)
    Source.objects.update(synced_at=timezone.now() - dt.timedelta(hours=1))
    pause(source)
    assert checked("sync_lag").state == "crossed"


def test_a_sound_source_that_is_paused_raises_no_alarm_but_is_not_green(source):
    pause(source)
    page = text_of("/health/")
    assert ("is paused, so its new threads" in page, GREEN in page) == (True, False)
    assert program().get("/api/v1/health/").json()["crossed"] == []


def alert(path=None):
    page = text_of(path, "reviewer") if path else text_of(thread().get_absolute_url())
    found = re.search(r'class="source-alert.*?</p>', page)
    return re.findall("<strong>(.*?)</strong>", found[0]) if found else []


def test_a_threads_page_says_when_its_source_is_behind_paused_or_failing(app, source):
    assert alert() == []
    Source.objects.update(synced_at=timezone.now() - dt.timedelta(hours=1))
    assert alert() == ["Syncing of bank is behind."]
    pause(source)
    assert alert() == ["Syncing of bank is paused."]
    spoil(app, source)
    assert alert() == ["The source bank cannot be read.", "Syncing of bank is paused."]


def test_a_reviews_page_and_its_updates_say_so_too(reviews):
    review = reviews.pause("approval")
    source, page = review.thread.source, review.get_absolute_url()
    paths = [page, reverse("timetravel:review-team", args=[review.pk])]
    paths += [reverse("timetravel:review-together", args=[review.pk])]
    assert list(map(alert, paths)) == [[]] * 3
    spoil(reviews.app, source)
    pause(source)
    said = [f"The source {source} cannot be read.", f"Syncing of {source} is paused."]
    assert list(map(alert, paths)) == [said] * 3


@on_both_stores
def test_a_threads_page_says_when_its_store_is_gone(app, source):
    if app.is_postgres:
        app.execute("DROP TABLE checkpoints")
    else:
        os.remove(app.address)
    fail(source)
    assert alert() == ["The source bank cannot be read: its store is gone."]


def test_a_threads_page_says_when_a_mirror_lost_rows(source):
    Source.objects.update(kind=Source.Kind.PUSH, report={"unsent": 2})
    assert alert() == ["The application could not send all that it saved."]
