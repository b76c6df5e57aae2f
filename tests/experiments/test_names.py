"""The names that experiments and cases get when nobody gives one."""

from django.urls import reverse

from tests.experiments.support import ENGINEER
from tests.support.reviews import signed_in
from timetravel.conf import MaskingConfig
from timetravel.experiments.suites.actions import build_suite
from timetravel.models import Case, Experiment, Thread


def test_forks_of_one_field_get_names_of_their_own_with_no_text_or_masked_value(reviews, configure):
    review, client = reviews.pause("transfer"), signed_in("admin")
    url = reverse("timetravel:fork", args=[review.thread_id])
    for field, value in (
        *(("risk_score", "0.5"), ("risk_score", "0.75"), ("risk_score", "0.75")),
        *(("note", "Ann"), ("note", "Bo"), ("attempts", "7777")),
    ):
        if field == "attempts":
            configure(masking=MaskingConfig(patterns=["7777"]))
        sent = {"do": "start", f"edits.{field}": value}
        assert client.post(f"{url}?checkpoint={review.checkpoint_id}", sent).status_code == 302
    assert list(Experiment.objects.order_by("pk").values_list("name", flat=True)) == [
        *("Sets risk_score to 0.5", "Sets risk_score to 0.75", "Sets risk_score to 0.75 (2)"),
        *("Sets note", "Sets note (2)", "Sets attempts"),
    ]


def test_a_case_from_a_threads_first_input_is_from_the_start(reviews):
    reviews.app.start("plain", "t-1")
    reviews.sync()
    build_suite(actor=ENGINEER, suite="all", source=reviews.source, threads=Thread.objects.all())
    assert Case.objects.get().name == "t-1 from the start"
