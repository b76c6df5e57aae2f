import re
from decimal import Decimal

import pytest

from tests.experiments.support import before, values
from tests.support.reviews import signed_in
from timetravel.conf import ExperimentsConfig, MaskingConfig
from timetravel.models import Grant, Source
from timetravel.models.experiments import Experiment


def fork_url(thread, node):
    return f"/threads/{thread.pk}/fork/?checkpoint={before(thread, node).checkpoint_id}"


@pytest.mark.slow
def test_the_form_makes_each_kind_of_fork_and_keeps_what_was_typed(experiments):
    url, client = fork_url(experiments.record("routed"), "small"), signed_in("engineer")
    assert "restarts from START, and keeps the state" in client.get(url).text
    for typed, field, expected in [
        ({"edits.total": "20"}, "total", 20),
        ({"updates.total": "20", "mode.total": "reduce"}, "total", 62),
        ({"updates.word": "longer", "mode.word": "reduce"}, "word", "longer"),
        ({"route": "as_node", "as_node": "small", "goto": "large"}, "log", ["price", "close"]),
        ({"route": "input", "input": '{"amount": 500}'}, "total", 84),
        ({"unset.log": "on"}, "log", ["small", "close"]),
        ({"stop_before": "close"}, "log", ["price", "small"]),
    ]:
        assert client.post(url, typed | {"do": "start"}).status_code == 302
        assert values(experiments.finish(Experiment.objects.latest("pk")))[field] == expected
    for typed, message in [
        ({"context": "[1]"}, "must be a JSON object"),
        ({"timeout": "soon"}, "must be a number"),
        ({"route": "input"}, "Write the new input"),
        ({"edits.total": "20", "unset.total": "on"}, "both changed and removed"),
        ({"fault_node": "nowhere"}, "nowhere"),
    ]:
        reply = client.post(url, typed | {"do": "start", "name": "<b>mine</b>"})
        assert (reply.status_code, message in reply.text) == (400, True)
        assert 'value="&lt;b&gt;mine&lt;/b&gt;"' in reply.text
    client.post(url, {"do": "start", "fault_node": "close", "fault": "KeyError: gone"})
    broken = experiments.finish(Experiment.objects.latest("pk"))
    assert (broken.name, broken.status) == ("Breaks close", "failed")
    assert "KeyError" in broken.run.error


@pytest.mark.parametrize(("mode", "total"), [("set", 20), ("reduce", 43)])
def test_a_value_in_the_box_that_is_not_chosen_is_never_dropped_unseen(experiments, mode, total):
    url, client = fork_url(experiments.record("routed"), "small"), signed_in("engineer")
    typed = {"edits.total": "20", "updates.total": "1", "mode.total": mode}
    for action in ("add", "start"):
        reply = client.post(url, typed | {"do": action})
        assert (reply.status_code, "This would leave out" in reply.text) == (400, True)
    assert not Experiment.objects.exists()
    tick = re.search(r'name="discard.total"\s+value="(\w+)"', reply.text)[1]
    assert client.post(url, typed | {"do": "start", "discard.total": tick}).status_code == 302
    assert values(experiments.finish(Experiment.objects.get()))["total"] == total


def test_a_double_click_runs_nothing_twice(experiments):
    url, client = fork_url(experiments.record("paying"), "price"), signed_in("engineer")
    token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', client.get(url).text)[1]
    form = {"do": "start", "csrfmiddlewaretoken": token, "stepwise": "on"}
    assert client.post(url, form).url == client.post(url, form).url
    paused = experiments.finish(Experiment.objects.get())
    for _ in range(2):
        reply = client.post(f"/experiments/{paused.pk}/continue/", {"run": paused.run_id})
        assert reply.url == paused.get_absolute_url()
    assert (experiments.finish(paused).status, experiments.app.payments()) == ("done", ["paid 50"])
    client.post(url, form | {"edits.amount": "60"})  # after Back, with another value
    assert Experiment.objects.count() == 2


def test_a_misspelt_guard_is_pointed_out_before_anything_runs(experiments, configure):
    configure(experiments=ExperimentsConfig(guarded_nodes=["pya", "clo*"]))
    page = signed_in("engineer").get(fork_url(experiments.record("paying"), "price")).text
    assert "names pya, which is no node" in page


@pytest.mark.slow
def test_pages_follow_the_origins_masking_and_access(experiments, configure):
    guards = ExperimentsConfig(guarded_nodes=["pay"])
    configure(masking=MaskingConfig(fields=["seen"]), experiments=guards)
    thread = experiments.record("paying", amount=Decimal(1), seen="hush-1")
    held = experiments.fork("price", edits={"seen": "hush-2"})
    client = signed_in("engineer")
    compare = f"/experiments/compare/?e={held.pk}"
    urls = [
        held.get_absolute_url(),
        held.thread.get_absolute_url(),
        compare,
        fork_url(thread, "pay"),
    ]
    for url in [*urls, "/experiments/"]:
        reply = client.get(url)
        assert (url, reply.status_code, "hush" in reply.text) == (url, 200, False)
        assert "paid 1" not in reply.text

    Grant.objects.update(source=Source.objects.create(name="other", kind="push"))
    assert [client.get(url).status_code for url in urls] == [404] * 4
    assert not re.search(r"what if\s*</a>", client.get("/experiments/").text)
    Grant.objects.update(source=thread.source)
    assert [client.get(url).status_code for url in urls] == [200] * 4


@pytest.mark.slow
def test_a_form_for_an_earlier_stop_does_not_continue_a_later_one(experiments):
    experiments.record("routed")
    stepped, client = experiments.fork("price", stepwise=True), signed_in("engineer")
    url, form = f"{stepped.get_absolute_url()}continue/", {"run": stepped.run_id, "do": "step"}
    assert client.post(url, form).status_code == 302
    experiments.drain()
    runs = stepped.thread.runs.count()
    assert "has been continued already" in client.post(url, form, follow=True).text
    assert stepped.thread.runs.count() == runs
    assert values(experiments.finish(stepped))["log"] == ["price", "small"]


@pytest.mark.slow
def test_the_list_and_the_tree_take_no_more_queries_for_more_experiments(
    experiments, django_assert_max_num_queries
):
    thread, client = experiments.record("routed"), signed_in("viewer")

    def queries():
        with django_assert_max_num_queries(55) as made:
            pages = [client.get(url).text for url in ("/experiments/", thread.get_absolute_url())]
        links = [len(re.findall(r"what if\s*</a>", page)) for page in pages]
        assert links == [Experiment.objects.count()] * 2
        return len(made)

    first = experiments.fork("price")
    queries()  # the first view of a thread is recorded
    few = queries()
    experiments.start("small"), experiments.start("small", thread=first.thread)
    assert queries() == few


def test_the_list_is_narrowed_to_one_thread_or_to_ones_own(experiments):
    thread, client = experiments.record("routed"), signed_in("engineer")
    client.post(fork_url(thread, "price"), {"do": "start", "name": "my own"})
    Experiment.objects.filter(pk=experiments.start("price").pk).update(actor="user:999")
    everything, mine = (client.get(f"/experiments/?{q}").text for q in ("", "mine=1"))
    assert "my own</a>" in everything and "what if</a>" in everything
    assert "my own</a>" in mine and "what if</a>" not in mine
    assert "what if</a>" in client.get(f"/experiments/?thread={thread.pk}").text
    for query in ("?thread=x", f"?thread={2**70}", "?thread=999", "compare/?e=x", "compare/?e="):
        assert client.get(f"/experiments/{query}").status_code == 404


def test_only_the_chosen_route_is_read(experiments):
    url, client = fork_url(experiments.record("routed"), "small"), signed_in("engineer")
    typed = {"do": "start", "input": "{not json", "goto": "large", "as_node": "small"}
    assert "The new input is not valid JSON" in client.post(url, typed | {"route": "input"}).text
    assert client.post(url, typed | {"route": "goto"}).status_code == 302
    assert Experiment.objects.get().fork == {"goto": ["large"]}
