"""What a thread's filter, its bundle and a filtered export take in."""

import io
import json
import zipfile

import pytest

from tests.audit.retention.support import assert_trail_verifies, command, erase_thread, tables_with
from tests.audit.support import body, selected
from tests.support.reviews import signed_in
from timetravel.audit.bundles.actions import make_bundle
from timetravel.audit.events import SHELL
from timetravel.experiments.actions import delete_experiment, start_experiment
from timetravel.models import Thread

LOOKS = ["thread.unmasked", "thread.viewed"]


def looks(**filters):
    found = selected(**filters).entries.filter(event__in=LOOKS)
    return sorted(found.values_list("event", flat=True))


@pytest.mark.parametrize("deleted", [False, True])
def test_a_look_through_an_experiment_counts_for_the_real_thread(reviews, tmp_path, deleted):
    reviews.pause("approval", "bystander")
    real = reviews.pause("approval").thread
    step, origin, tried = real.checkpoint_set.get(step=0).checkpoint_id, real, []
    for _ in range(2):
        tried.append(start_experiment(actor=SHELL, thread=origin, checkpoint_id=step, name="try"))
        reviews.drain()
        origin = Thread.objects.get(pk=tried[-1].thread_id)
    reveal = f"{origin.get_absolute_url()}reveal/"
    signed_in("admin").post(reveal, {"reason": "zqcuriosity"}, follow=True)
    if deleted:
        delete_experiment(actor=SHELL, experiment=tried[0])

    assert looks(thread_id="t-1") == looks(thread=real.pk) == LOOKS
    assert looks(thread_id="bystander") == []
    make_bundle(actor=SHELL, thread=real, file=(file := io.BytesIO()), reveal=None)
    for member in ("trail.jsonl", "report.html"):
        assert b"zqcuriosity" in zipfile.ZipFile(file).read(member)
    (path := tmp_path / "bundle.zip").write_bytes(file.getvalue())
    assert "is intact" in command("audit", "verify", path)

    erase_thread()
    assert (looks(thread=real.pk), tables_with("zqcuriosity")) == (LOOKS, set())
    assert_trail_verifies()


def test_an_export_is_of_the_fields_that_were_sent_with_it(reviews):
    for name in ("t-1", "t-2"):
        signed_in("viewer").get(reviews.pause("approval", name).thread.get_absolute_url())
    command("audit", "seal")
    client = signed_in("auditor")

    def exported(query, **fields):
        lines = map(json.loads, body(client.post(f"/audit/export/{query}", fields)).splitlines())
        return [line for line in lines if "seq" in line]

    entries = exported("?thread_id=t-2", thread_id="t-1")
    assert {line["thread_key"] for line in entries} == {reviews.thread().pk}
    assert "archive.sealed" in {line["event"] for line in exported("?thread_id=t-2", thread_id="")}
    entries = exported("", since="2020-01-01")
    assert f"{len(entries)} entries" in client.get("/audit/?since=2020-01-01").text
