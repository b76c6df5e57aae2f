"""Figures against their thresholds, and who is told of a crossing."""

import datetime as dt
import time

import pytest
from django.db.models import F
from django.utils import timezone

from tests.monitoring.health.support import checked, enter, source, stock
from tests.monitoring.notifications.receivers import SECRET, receiver
from timetravel.archive.rollups import Entries
from timetravel.conf import Config, read_section
from timetravel.errors import Invalid
from timetravel.models import Source
from timetravel.models.monitoring import Alarm, Bucket, Delivery
from timetravel.monitoring.notifications.messages import Notification
from timetravel.monitoring.tasks import drain


def test_a_target_is_met_only_with_samples_enough_to_show_it(db):
    for name, entries, state, shown in (
        ("restore_percent", [], "not_measured", ""),
        ("restore_percent", [("restore", 9999)], "too_few_samples", "100%"),
        ("restore_percent", [("restore", 10_000)], "met", "100%"),
        ("restore_percent", [("restore", 9999), ("restore_failed", 1)], "crossed", "99.99%"),
        ("restore_percent", [("restore", 10**6), ("restore_failed", 1)], "met", "99.9999%"),
        ("conflict_percent", [("written", 999)], "too_few_samples", "0%"),
        ("conflict_percent", [("written", 1000), ("conflict", 1)], "crossed", "0.1%"),
        ("conflict_percent", [("written", 2000), ("conflict", 1)], "met", "0.05%"),
        ("save_ms", [("save", 9, 0.002), ("save", 1, 0.3)], "too_few_samples", "400 ms"),
        ("save_ms", [("save", 9, 0.002), ("save", 2, 0.3)], "crossed", "400 ms"),
        ("save_ms", [("save", 99, 0.0499), ("save", 1, 9)], "met", "50 ms"),
        ("save_ms", [("save", 100, 0.05)], "crossed", "60 ms"),
        ("save_ms", [("save_failed", 2)], "crossed", ""),
    ):
        Bucket.objects.all().delete()
        for entry in entries:
            enter(*entry)
        found = checked(name)
        assert (entries, found.state, found.shown) == (entries, state, shown)


def test_growth_needs_a_day_and_an_archive_of_some_size(db, monkeypatch):
    began = time.time()

    def sample(hours, megabytes):
        monkeypatch.setattr(time, "time", lambda: began + hours * 3600)
        entries = Entries(source().pk)
        entries.sample("size", megabytes * 10**6)
        entries.save()
        found = checked("growth_percent")
        return found.state, found.shown

    assert sample(0, 1) == sample(23, 1) == ("too_few_samples", "")
    assert sample(47, 100) == ("too_few_samples", "+9,900.0% a day")
    assert sample(71, 104) == ("met", "+4.0% a day")
    assert sample(119, 116.48) == ("crossed", "+6.0% a day")  # the server was off for a day
    assert sample(143, 58.24) == ("met", "-50.0% a day")


@pytest.mark.slow
def test_a_crossing_and_its_end_are_told_once_however_it_flaps(db, configure, monkeypatch):
    def lag(seconds, lasted=0):
        Source.objects.update(synced_at=timezone.now() - dt.timedelta(seconds=seconds))
        stock()
        Alarm.objects.update(turning_since=F("turning_since") - dt.timedelta(seconds=lasted))
        stock()
        return list(Delivery.objects.order_by("pk").values_list("kind", flat=True))

    Source.objects.create(name="orders", kind="sqlite")
    enter("restore_failed", name="muted")
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    with receiver() as hook:
        channels = {"ops": {"url": hook.url, "secret_env": "HOOK_SECRET"}}
        health = {"notify": ["ops"], "mute": ["restore_percent"]}
        config = read_section(Config, {"health": health, "delivery": {"channels": channels}})
        configure(health=config.health, delivery=config.delivery, base_url="https://tt.example")
        assert lag(400, lasted=100) == lag(0) == lag(400, lasted=100) == []
        assert lag(400, lasted=30) == ["health.crossed"]
        assert (
            lag(0, lasted=800) == lag(400, lasted=999) == lag(0, lasted=800) == ["health.crossed"]
        )
        assert lag(0, lasted=101) == lag(0, lasted=999) == ["health.crossed", "health.recovered"]
        drain("channels.ops")
    crossed, recovered = (event["data"] for event in hook.events())
    assert (crossed["figure"], crossed["threshold"], recovered["state"]) == ("sync_lag", 300, "met")
    assert crossed["url"] == "https://tt.example/health/?source=orders"
    subject, body = Notification(Delivery.objects.earliest("pk")).as_text()
    assert subject == "[timetravel] Threshold crossed: Sync lag of orders"
    assert "Sync lag: 7 min (crossed). The target is under 5 min." in body


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"notify": ["ops"]}, "health.notify: there is no table delivery.channels.ops"),
        ({"restore_percent": 100}, "health.restore_percent must be below 100"),
        ({"window": "1h"}, "health.window must be one of 3h"),
        ({"mute": ["growth"]}, "health.mute holds 'growth'"),
    ],
)
def test_a_bad_setting_is_named(table, said):
    with pytest.raises(Invalid, match=said):
        read_section(Config, {"health": table})
