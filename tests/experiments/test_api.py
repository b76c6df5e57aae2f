import json
from decimal import Decimal

import pytest
from langchain_core.messages import HumanMessage

from tests.experiments.support import before
from tests.support.api import Api
from timetravel.audit.log import details_of
from timetravel.conf import ExperimentsConfig, MaskingConfig
from timetravel.formats.values import MASK
from timetravel.models import AuditEntry, Item, Source, Thread


def fork(experiments, api, node, nth=-1, route="forks", **body):
    thread = experiments.thread()
    place = {"checkpoint_id": before(thread, node, nth).checkpoint_id, "name": "what if"}
    status, reply = api.post(f"threads/{thread.pk}/{route}/", place | body)
    experiments.drain()
    return reply if status == 202 else (status, reply)


@pytest.mark.parametrize("kind", ["sqlite", "push", "upload"])
def test_any_kind_of_source_can_be_forked_even_on_a_read_only_server(
    experiments, monkeypatch, kind
):
    thread, api = experiments.record("routed"), Api("engineer")
    Source.objects.update(kind=kind, read_only=True)
    monkeypatch.setenv("TIMETRAVEL_READ_ONLY", "1")
    started = fork(experiments, api, "price", edits={"amount": "500"}, reason="a hunch")
    assert api.get(f"runs/{started['run']['id']}/")[1]["status"] == "succeeded"
    state = api.get(f"threads/{started['thread']['id']}/state/")[1]
    assert (state["values"]["log"], state["next"]) == (["price", "large", "close"], [])
    assert [found["id"] for found in api.get("threads/")[1]["results"]] == [thread.pk]
    assert [found["name"] for found in api.get("sources/")[1]["results"]] == ["bank"]
    (listed,) = api.get("experiments/", thread=thread.pk)[1]["results"]
    assert (listed["status"], listed["reason"], listed["fork"]) == (
        "done",
        "a hunch",
        {"edits": {"amount": "500"}},
    )
    assert listed["code"] == api.get(f"runs/{started['run']['id']}/")[1]["result"]["code"]
    assert len(listed["code"]["digest"]) == 16


def test_a_preview_shows_what_a_reducer_makes_and_runs_nothing(experiments):
    experiments.record("routed")
    api = Api("engineer")
    for part, after in (("edits", 20), ("updates", 62)):
        run = fork(experiments, api, "small", route="forks/preview", **{part: {"total": 20}})["run"]
        result = api.get(f"runs/{run['id']}/")[1]["result"]
        assert result["changes"] == {"total": {"before": 42, "after": after}}
        assert result["next"] == ["small"]
    assert Thread.objects.count() == 1


@pytest.mark.slow
def test_variants_and_repeats_are_compared_by_outcome(experiments):
    thread, api = experiments.record("routed"), Api("engineer")
    variants = [{"name": "same"}, {"name": "more", "edits": {"amount": "500"}}]
    started = fork(experiments, api, "price", variants=variants, repeat=2)["experiments"]
    keys = [one["experiment"]["id"] for one in started]
    found = api.get(f"threads/{thread.pk}/comparison/", experiment=keys)[1]
    assert found["parting"]["checkpoint_id"] == before(thread, "price").checkpoint_id
    assert sorted(found["changed_fields"]) == ["amount", "log"]
    assert [(b["name"], b["outcome"], b["path"][1]) for b in found["branches"]] == [
        ("The original", 1, "small"),
        ("same #1", 1, "small"),
        ("same #2", 1, "small"),
        ("more #1", 2, "large"),
        ("more #2", 2, "large"),
    ]


@pytest.mark.slow
def test_a_blocked_tool_is_confirmed_and_tokens_count_from_the_parting(experiments, configure):
    configure(experiments=ExperimentsConfig(safe_tools=["look_up"]))
    thread = experiments.record("agent", {"messages": [HumanMessage("Refund me")], "amounts": [10]})
    api = Api("engineer")
    replay = fork(experiments, api, "model", 0)["experiment"]["id"]
    later = fork(experiments, api, "tools")["experiment"]["id"]
    for key, tokens in ((replay, {"input": 10, "output": 5}), (later, None)):
        found = api.get(f"threads/{thread.pk}/comparison/", experiment=key)[1]
        assert found["changed_fields"] == []  # though the messages and calls have new IDs
        assert [branch["tokens"] for branch in found["branches"]] == [tokens, tokens]

    forked = fork(experiments, api, "model", 0, edits={"amounts": [9]})
    path = f"experiments/{forked['experiment']['id']}/"
    (held,) = api.get(path)[1]["held"]
    assert (held["name"], held["arguments"], held["recorded"]) == (
        "refund",
        {"amount": 9},
        {"amount": 10},
    )
    assert api.post(f"{path}continue/", {"calls": {held["id"]: "yes"}})[0] == 400
    assert api.post(f"{path}continue/", {"calls": {held["id"]: "run"}})[0] == 202
    assert api.post(f"{path}continue/", {"calls": {held["id"]: "run"}})[0] == 409
    experiments.drain()
    assert (api.get(path)[1]["status"], experiments.app.payments().count("refunded 9")) == (
        "done",
        1,
    )


def test_a_question_is_answered_in_place_and_never_queued(experiments):
    experiments.record("asking", {"seen": ""})
    api = Api()
    queued = api.get("reviews/")[1]["results"]
    path = f"experiments/{fork(experiments, api, 'ask')['experiment']['id']}/"
    assert [question["value"] for question in api.get(path)[1]["questions"]] == ["Name?"]
    assert api.post(f"{path}continue/", {"answer": "Bo"})[0] == 202
    experiments.drain()
    assert [question["value"] for question in api.get(path)[1]["questions"]] == ["Age?"]
    assert api.get("reviews/")[1]["results"] == queued


def test_the_cap_counts_forks_of_forks_and_deleting_makes_room(experiments, configure):
    configure(experiments=ExperimentsConfig(per_thread=2))
    experiments.record("routed")
    api, items = Api("engineer"), Item.objects.count()
    first = experiments.fork("price")
    experiments.fork("small", thread=first.thread)
    status, reply = fork(experiments, api, "price")
    assert (status, "2 of at most 2" in reply["detail"]) == (409, True)
    assert Api("viewer").client.delete(f"/api/v1/experiments/{first.pk}/").status_code == 403
    assert api.client.delete(f"/api/v1/experiments/{first.pk}/").status_code == 204
    assert (Thread.objects.count(), Item.objects.count()) == (1, items)
    assert fork(experiments, api, "price", repeat=3)[0] == 409
    assert api.get("experiments/")[1]["results"] == []


@pytest.mark.slow
def test_a_masked_value_is_neither_shown_nor_written_back(experiments, configure):
    configure(masking=MaskingConfig(fields=["seen"]))
    thread, api = experiments.record("routed", amount=Decimal(1), seen="hush-1"), Api("engineer")
    kept = fork(experiments, api, "small", edits={"seen": MASK})
    changed = fork(experiments, api, "small", edits={"seen": "hush-2"})
    previewed = fork(experiments, api, "small", route="forks/preview", edits={"seen": "hush-2"})
    assert fork(experiments, api, "small", input={"seen": MASK})[0] == 400
    keys = [one["experiment"]["id"] for one in (kept, changed)]
    compared = api.get(f"threads/{thread.pk}/comparison/", experiment=keys)[1]
    assert [branch["outcome"] for branch in compared["branches"]] == [1, 1, 2]
    replies = [api.get("experiments/"), api.get(f"runs/{previewed['run']['id']}/"), compared]
    assert "hush" not in json.dumps([replies, list(map(details_of, AuditEntry.objects.all()))])


def test_a_bad_body_names_its_fault_and_leaves_nothing(experiments):
    experiments.record("routed")
    api = Api("engineer")
    for body, field in [
        ({"checkpoint_id": "nowhere"}, "checkpoint_id"),
        ({"name": None}, "name"),
        ({"edits": {"amont": 1}}, "edits.amont"),
        ({"edits": {"total": 2**70}}, "edits"),
        ({"variants": []}, "repeat"),
        ({"repeat": 21}, "repeat"),
    ]:
        status, reply = fork(experiments, api, "small", **body)
        assert (status, reply["field"], Thread.objects.count()) == (400, field, 1)


def test_a_diff_with_an_experiment_sees_a_change_behind_a_mask(experiments, configure):
    configure(masking=MaskingConfig(fields=["amount"]))
    thread, api = experiments.record("routed"), Api("engineer")
    experiment = experiments.fork("price", edits={"amount": "51"})
    status, diff = api.get(f"threads/{thread.pk}/diff/", experiment=experiment.pk)
    assert (status, diff["changed_fields"]) == (200, ["amount"])
    assert (diff["changes"][0]["before"], diff["changes"][0]["after"]) == (MASK, MASK)
    assert api.get(f"threads/{thread.pk}/diff/", experiment=experiment.pk + 1)[0] == 404


def test_a_route_that_takes_a_body_answers_options(archive):
    client = Api("engineer").client
    for path in ("suites/", "experiments/1/continue/", "threads/1/forks/"):
        assert "POST" in client.options(f"/api/v1/{path}").headers["Allow"]
    assert client.get("/api/v1/experiments/?mine=1").status_code == 200
