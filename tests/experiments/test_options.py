from dataclasses import fields, replace

from django.core.management import load_command_class

from tests.experiments.support import before
from tests.support.reviews import signed_in
from timetravel.experiments.options import FORK_OPTIONS
from timetravel.experiments.serializers import VariantSerializer
from timetravel.models.experiments import Experiment
from timetravel.runner.protocol.forks import Fork


def test_every_field_of_a_fork_is_an_option_unless_only_a_case_gives_it():
    assert {f.name for f in fields(Fork)} == {*FORK_OPTIONS, "node_results", "tool_results"}


def test_one_declaration_reaches_the_page_the_api_and_the_command(experiments, monkeypatch):
    declared = replace(FORK_OPTIONS["stepwise"], label="Slowly", description="Slow.", flag="--slow")
    monkeypatch.setitem(FORK_OPTIONS, "stepwise", declared)
    thread, client = experiments.record("routed"), signed_in("engineer")

    url = f"/threads/{thread.pk}/fork/?checkpoint={before(thread, 'price').checkpoint_id}"
    assert "Slowly" in client.get(url).text
    client.post(url, {"do": "start", "stepwise": "on"})
    assert Experiment.objects.get().fork == {"stepwise": True}

    assert VariantSerializer().fields["stepwise"].help_text == "Slow."
    parser = load_command_class("timetravel", "fork").create_parser("timetravel", "fork")
    assert parser.parse_args(["t-1", "head", "--slow"]).stepwise is True
