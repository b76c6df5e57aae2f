import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

import timetravel
from tests.corpus import graphs
from tests.support.archives import on_both_archives
from timetravel.archive.compressing import expand
from timetravel.audit.events import SHELL
from timetravel.errors import Conflict
from timetravel.models import Item, Review, Source, Thread, Write
from timetravel.sources.actions import remove_source

pytestmark = pytest.mark.slow


@on_both_archives
def test_it_passes_the_conformance_suite_with_every_optional_capability(archive):
    sources = (f"suite-{number}" for number in range(100))

    @checkpointer_test(name="timetravel")
    async def fresh():
        with timetravel.Checkpointer(next(sources)) as saver:
            yield saver

    results = asyncio.run(validate(fresh)).results
    assert {name: found.failures for name, found in results.items() if not found.passed} == {}
    assert {"prune", "copy_thread", "delete_for_runs"} < results.keys()
    assert sum(found.tests_passed for found in results.values()) >= 81


def told(graph, thread_id):
    """Every checkpoint of every namespace, without the IDs that differ between two runs."""
    config = graphs.cfg(thread_id)
    history = list(graph.get_state_history(config))
    position = {state.config["configurable"]["checkpoint_id"]: n for n, state in enumerate(history)}
    root = [
        (
            state.values,
            state.next,
            state.metadata,
            state.parent_config and position[state.parent_config["configurable"]["checkpoint_id"]],
            [(task.name, task.error, task.interrupts, task.result) for task in state.tasks],
        )
        for state in history
    ]
    inner = [
        (saved.metadata, sorted(saved.checkpoint["channel_values"].items()), saved.pending_writes)
        for saved in graph.checkpointer.list(config)
        if saved.config["configurable"]["checkpoint_ns"]
    ]
    return re.sub(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", "ID", repr((root, inner)))


def test_the_corpus_graphs_leave_the_same_histories_as_on_sqlite_saver(bind, tmp_path):
    def both(scenario):
        histories = []
        for graph in map(bind, [getattr(graphs, scenario.graph)] * 2, (official, ours)):
            if scenario.graph == "fan_out":  # or what a join stores depends on a race with saving
                graph = graph.with_config(configurable={"__pregel_durability": "sync"})
            scenario.drive(graph, scenario.thread_id)
            histories.append(told(graph, scenario.thread_id))
        return histories

    ours = bind("plain").checkpointer
    with SqliteSaver.from_conn_string(":memory:") as official:
        # The lagging scenario is "fan-out" again, with seconds of sleep put before each save.
        for scenario in (s for s in graphs.SCENARIOS if s.thread_id != "fan-out-lagging-saver"):
            expected, found = both(scenario)
            assert found == expected, scenario.thread_id
            thread = Thread.objects.get(digest=Thread.digest_of(scenario.thread_id))
            standing = "pending" if scenario.status == "paused" else scenario.status
            assert thread.standing == standing, scenario.thread_id
            assert thread.reviews.filter(status="open").count() == scenario.open, scenario.thread_id


def stored(saver, config):
    return saver.put(config(checkpoint_ns=""), empty_checkpoint(), {}, {})


@on_both_archives
def test_only_a_batch_of_control_writes_replaces_what_is_stored(saver, config):
    at = stored(saver, config)
    saver.put_writes(at, [("__resume__", ["a"]), ("out", 1)], "task")
    saver.put_writes(at, [("__resume__", ["b"]), ("out", 2), ("more", 3)], "task")
    values = lambda: [write[1:] for write in saver.get_tuple(at).pending_writes]  # noqa: E731
    assert values() == [("__resume__", ["a"]), ("out", 1), ("more", 3)]
    saver.put_writes(at, [("__resume__", ["c"])], "task")
    assert values() == [("__resume__", ["c"]), ("out", 1), ("more", 3)]


@on_both_archives
def test_of_two_savers_that_race_for_one_write_the_first_stays(saver, config):
    with timetravel.Checkpointer() as other, ThreadPoolExecutor(2) as pool:
        for number in range(10):
            at = config(f"t-{number}", checkpoint_ns="", checkpoint_id="1")
            list(pool.map(lambda s, at=at: s.put_writes(at, [("a", id(s))], "x"), (saver, other)))
    assert list(Write.objects.values_list("revision", flat=True)) == [0] * 10


def test_a_long_list_is_paged_filtered_and_limited(saver, config):
    for step in range(45):
        saver.put(config(checkpoint_ns=""), empty_checkpoint(), {"step": step, "odd": step % 2}, {})

    def steps(**options):
        return [saved.metadata["step"] for saved in saver.list(config(), **options)]

    assert steps() == list(range(44, -1, -1))
    assert steps(filter={"odd": 1}) == list(range(43, 0, -2))
    assert steps(filter={"odd": 0}, limit=21) == list(range(44, 2, -2))
    assert steps(limit=0) == []


def test_an_async_graph_pauses_and_resumes(bind, config, transfer):
    graph = bind("nested")
    asyncio.run(graph.ainvoke(transfer, config()))
    assert Review.objects.get().status == "open"
    assert asyncio.run(graph.ainvoke(Command(resume=True), config()))["outcome"] == "sent"
    assert Review.objects.get().closure == Review.Closure.ANSWERED


def test_versions_have_the_form_of_the_official_savers(saver):
    first = saver.get_next_version(None, None)
    branches = {saver.get_next_version(first, None) for _ in range(2)}
    assert re.fullmatch(r"0{31}1\.0\.\d+", first)
    assert len(branches) == 2
    assert all(version.startswith(f"{2:032}.") for version in branches)


def test_an_encrypting_serde_keeps_state_encrypted(archive, bind, config):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    with timetravel.Checkpointer(serde=serde) as saver:
        bind("plain", saver).invoke({"note": "lavender " * 30}, config())
        assert bind("plain", saver).get_state(config()).values["note"].startswith("lavender")
    assert Thread.objects.get().encrypted
    assert not any(b"lavender" in expand(item.data) for item in Item.objects.all())


def test_encryption_that_is_turned_on_covers_every_later_checkpoint(saver, bind, config):
    bind("plain").invoke({"note": "lavender"}, config())
    earlier = len(list(saver.list(config())))

    class Noting(EncryptedSerializer):
        def loads_typed(self, data):
            kinds.append(data[0])
            return super().loads_typed(data)

    kinds, cipher = [], EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16).cipher
    with timetravel.Checkpointer(serde=Noting(cipher)) as encrypting:
        bind("plain", encrypting).invoke({"note": "thyme"}, config())
        later = list(encrypting.list(config()))[:-earlier]
    with timetravel.Checkpointer(serde=Noting(cipher)) as reading:
        kinds.clear()
        values = [reading.get_tuple(each.config).checkpoint["channel_values"] for each in later]
    assert [value["note"] for value in values] == ["thyme"] * 4 + ["lavender"]
    assert {kind.rpartition("+")[2] for kind in kinds} == {"aes"}


def test_a_name_that_belongs_to_another_kind_of_source_is_refused(archive):
    Source.objects.create(name="orders", kind=Source.Kind.PUSH)
    with pytest.raises(Conflict, match="belongs to another source"):
        timetravel.Checkpointer("orders")


def test_two_sources_do_not_see_each_others_threads(saver, config):
    stored(saver, config)
    with timetravel.Checkpointer("other") as other:
        assert (other.get_tuple(config()), list(other.list(None))) == (None, [])


@on_both_archives
def test_it_goes_on_after_its_source_is_removed(saver, config):
    stored(saver, config)
    remove_source(actor=SHELL, source=Source.objects.get())
    assert saver.get_tuple(config()) is None
    at = stored(saver, config)
    assert saver.get_tuple(config()).config == at
