"""The page, the API and `/metrics`."""

import datetime as dt
import re
from pathlib import Path

from django.test import Client
from django.utils import timezone

import timetravel
from tests.monitoring.health.support import enter, on, program, scrape, stock
from tests.support import bank
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from tests.threads.graphs import Reader
from timetravel.conf import THRESHOLDS
from timetravel.models import Lease
from timetravel.models.monitoring import Survey

SECRET = "sk-" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4"


def use(name, thread_id="t-1"):
    with timetravel.Checkpointer(name) as saver:
        on(saver, bank.plain).invoke({}, {"configurable": {"thread_id": thread_id}})
    stock()


def test_a_fresh_installation_says_what_to_do(db):
    page = signed_in("viewer").get("/health/").text
    assert "Nothing to measure yet" in page
    assert (page.count("not measured"), "✓" in page) == (4, False)
    assert scrape(program()) == {}


def test_metrics_take_a_token_that_may_view(db):
    wrong = Client(headers={"Authorization": "Bearer tt_wrong"})
    clients = Client(), wrong, signed_in("admin"), program("agent"), program("viewer")
    assert [client.get("/metrics").status_code for client in clients] == [401, 401, 401, 403, 200]


def test_everything_is_masked_and_keeps_to_the_readers_sources(archive):
    use("ours", f"<b>{SECRET}"), use("theirs", "their-thread")
    enter("restore_failed", name="theirs-too")
    enter("node_error", label=f'<i>"\n\ud800 {SECRET}', name="ours-too")
    scoped, person = program(sources=["ours", "ours-too"]), signed_in("viewer")
    found = scrape(scoped)
    assert found["checkpoint_save_seconds_bucket", "+Inf", "ours"] == 5
    assert found["write_conflicts_total", "ours"] == found["runs_total", "failed", "ours"] == 0
    assert found["node_seconds_count", "second", "ours"] == 1
    assert found["archive_bytes", "ours"] == found["largest_thread_bytes", "ours"] > 0
    assert ("threshold_crossed", "restore_percent", "ours") not in found
    assert scrape(program())["threshold_crossed", "restore_percent", "theirs-too"] == 1

    reply = scoped.get("/api/v1/health/").json()
    assert [figure["name"] for figure in reply["figures"]] == list(THRESHOLDS)
    assert "theirs" not in f"{found}{reply}" and len(reply["largest_threads"]) == 1
    assert scoped.get("/api/v1/health/?source=theirs").status_code == 404
    assert scoped.get("/api/v1/health/?window=1h").json()["field"] == "window"
    page = person.get("/health/").text
    assert "Restore success rate of theirs-too" in page and "their-thread" in page
    assert not any(text in page for text in ("<b>", "<i>"))
    assert SECRET not in f"{page}{found}{reply}"
    assert "their-thread" not in person.get("/health/?source=ours").text


def test_a_chart_has_its_numbers_as_text(db):
    enter("save", 200, 0.011), enter("save", 200, 0.07, ago=5 * 3600)
    person = signed_in("viewer")
    page = person.get("/health/").text
    assert "Latest 12.5 ms" in page and "Highest 80 ms" in page
    assert page.count('class="marked"') == page.count('class="target"') == 1
    numbers = person.get("/health/?view=numbers").text
    assert re.findall(r'<td class="right">([^<]*)', numbers) == ["12.5 ms", "80 ms"]
    assert "✓ met" in person.get("/health/?window=3h").text.split("Restore success")[0]


def test_missing_workers_and_stale_counts_are_pointed_out(db):
    now = timezone.now()
    for name, queues, minutes in (("host:1", ["runs", "ingest"], 5), ("host:2", ["chores"], -1)):
        until, details = now + dt.timedelta(minutes=minutes), {"name": name, "queues": queues}
        Lease.objects.create(name=f"process:{name}", since=now, until=until, details=details)
    Survey.objects.create(ended_at=now - dt.timedelta(hours=1))
    page = signed_in("viewer").get("/health/").text
    assert re.findall(r"No worker serves the queue <code>(\w+)", page) == ["chores"]
    assert "no alarm is sent" in page and "host:2" not in page
    assert "silent" in signed_in("admin").get("/health/").text
    found = scrape(program())
    assert (found["workers", "runs"], found["workers", "chores"]) == (1, 0)


@on_both_archives
def test_reading_takes_the_same_few_queries_and_none_of_the_large_tables(
    archive, django_assert_max_num_queries
):
    def queries():
        readers = (signed_in("viewer"), "/health/"), (program(), "/metrics")
        with django_assert_max_num_queries(28) as captured:
            assert [client.get(path).status_code for client, path in readers] == [200, 200]
        return [query["sql"] for query in captured]

    use("first")
    few = queries()
    use("second"), use("third"), use("third", "t-2")
    assert len(queries()) == len(few)
    large = r'FROM "timetravel_(thread|checkpoint|write|item|decision)"'
    assert not re.search(large, " ".join(few))


def test_the_manual_names_every_setting_and_metric(db):
    manual = (Path(__file__).parents[3] / "docs/health.md").read_text()
    served = re.findall(r"# TYPE timetravel_(\w+)", program().get("/metrics").text)
    assert len(served) > 15
    assert [name for name in (*THRESHOLDS, *served) if f"`{name}`" not in manual] == []


def test_the_page_leads_with_what_is_measured(archive, app):
    reader = Reader(app)
    reader.run(bank.plain, {})
    stock()
    above, _, below = reader.client.get("/health/").text.partition('id="unmeasured"')
    assert 'id="queue_depth"' in above and 'id="save_ms"' in below
    assert "not measured" not in above
