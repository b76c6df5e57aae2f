"""What a writer remembers must never make the archive differ from one written without it."""

import random
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cache

import pytest
from django.db import transaction
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from tests.archive.reading import picture
from tests.archive.test_storage import rebuilt
from tests.support import bank
from tests.support.archives import on_both_archives
from timetravel.archive import fulltext, write_cache
from timetravel.archive.erasure import delete_rows
from timetravel.archive.write_cache import Tails
from timetravel.archive.writer import write_offers
from timetravel.formats.rows import WriteRow
from timetravel.models import Passage, Source, Tag
from timetravel.runner.checkpoints import checkpoint_row, only_control, place_of, write_rows


class Recorder(InMemorySaver):
    def __init__(self):
        super().__init__()
        self.calls = []

    def put(self, config, checkpoint, metadata, versions):
        metadata = {**metadata, "order_id": f"ORD-{len(self.calls) // 20}"}
        row = checkpoint_row(self.serde, place_of(config), checkpoint, metadata)
        self.calls.append([(row, True)])
        return super().put(config, checkpoint, metadata, versions)

    def put_writes(self, config, writes, task_id, task_path=""):
        rows = write_rows(self.serde, place_of(config), writes, task_id, task_path, ranked=False)
        self.calls.append([(row, only_control(writes)) for row in rows])
        super().put_writes(config, writes, task_id, task_path)


@cache
def calls_of(name):
    """Twice through a graph, with its questions answered, and then a fork from near the start."""
    graph = getattr(bank, name).copy({"checkpointer": (saver := Recorder())})
    config = {"configurable": {"thread_id": "t-1", "folder": "unused"}}
    for answer in ("no", "crash"):
        with suppress(ValueError):
            state = {"amount": Decimal(5), "risk_score": 0.9, "note": answer * 40, "stray": 1}
            graph.invoke(state, config, durability="sync")
            while (now := graph.get_state(config)).next or now.interrupts:
                asked = now.interrupts and Command(resume={now.interrupts[0].id: answer})
                graph.invoke(asked or None, config, durability="sync")
    early = list(graph.get_state_history(config))[-2].config["configurable"]
    graph.invoke(None, {"configurable": config["configurable"] | early}, durability="sync")
    return saver.calls


def source(name):
    return Source.objects.create(name=name, kind="checkpointer", interrupt_before=["notify"])


def everything(of):
    found = picture(of)
    for thread in of.threads.all():
        if not thread.checkpoint_count:  # so far, its times are those of its making
            del found[thread.thread_id]["started_at"], found[thread.thread_id]["updated_at"]
        found["reviews"] = sorted(thread.reviews.values_list("checkpoint_id", "title", "closure"))
        found["tags"] = sorted(Tag.objects.filter(thread=thread).values_list("name", "value"))
        found["texts"] = sorted(map(fulltext.text_of, Passage.objects.filter(thread=thread)))
    return found


def jumbled(calls, chance):
    """Calls overtake their neighbours, come twice, and are grouped, as in a real saver."""
    calls = [*calls]
    for at in range(len(calls) - 1):
        if chance.random() < 0.15:
            calls[at], calls[at + 1] = calls[at + 1], calls[at]
    while calls:
        size = chance.choice([1, 1, 1, 2, 3])
        yield [offer for call in calls[:size] for offer in call]
        if chance.random() < 0.93:
            del calls[:size]


@pytest.mark.slow
@on_both_archives
@pytest.mark.parametrize("name", ["nested", "signoff", "transfer", "form"])
def test_two_remembering_writers_store_what_a_forgetful_one_does(archive, name, monkeypatch):
    monkeypatch.setattr(write_cache, "_KEPT_CHECKPOINTS", 2)
    chance = random.Random(name)
    plain, remembered, writers = source("plain"), source("remembered"), [Tails(), Tails()]
    for offers in jumbled(calls_of(name), chance):
        if chance.random() < 0.15:
            writers.reverse()
        written = write_offers(remembered, offers, tails=writers[0])
        assert written == write_offers(plain, offers)
        assert everything(remembered) == everything(plain)
    assert rebuilt(remembered.threads.get()) == rebuilt(plain.threads.get())
    assert remembered.threads.get().reviews.exists()


@on_both_archives
def test_nothing_is_remembered_of_a_save_that_was_rolled_back_or_erased(archive):
    plain, remembered, memory = source("plain"), source("remembered"), Tails()
    calls = calls_of("plain")[:8]
    for _ in range(2):
        for offers in calls:
            with transaction.atomic():
                write_offers(remembered, offers, tails=memory)
                transaction.set_rollback(True)
            write_offers(remembered, offers, tails=memory)
            write_offers(plain, offers)
        assert rebuilt(remembered.threads.get()) == rebuilt(plain.threads.get())
        with transaction.atomic():
            delete_rows(remembered.threads.get())


def test_a_change_of_the_source_holds_from_the_next_save(archive):
    target, memory, calls = source("remembered"), Tails(), calls_of("plain")
    write_offers(target, calls[0], tails=memory)
    Source.objects.update(interrupt_before=["second"])
    titles = set()
    for offers in sorted(calls[1:8], key=lambda offers: offers[0][0].checkpoint_id):
        write_offers(target, offers, tails=memory)
        titles.update(target.threads.get().reviews.values_list("title", flat=True))
    assert titles == {"Paused before second"}


@pytest.mark.parametrize("archive", ["postgres"], indirect=True)
def test_an_ordinary_save_takes_few_round_trips_and_reads_no_stored_row(
    archive, django_assert_max_num_queries
):
    target, memory, calls = source("remembered"), Tails(), calls_of("plain")[:18]
    write_offers(target, calls[0], tails=memory)
    for offers in calls[1:]:
        with django_assert_max_num_queries(6) as made:
            write_offers(target, offers, tails=memory)
        reads = [query["sql"] for query in made if query["sql"].startswith("SELECT")]
        assert not any(f"timetravel_{table}" in "".join(reads) for table in ("item", "write"))


def test_memory_is_bounded_by_forgetting_the_threads_saved_longest_ago(archive, monkeypatch):
    monkeypatch.setattr(write_cache, "_KEPT_BYTES", 30_000)
    target, memory = source("remembered"), Tails()
    for number in range(4):
        for offers in calls_of("plain")[:18]:
            offers = [(replace(row, thread_id=str(number)), how) for row, how in offers]
            write_offers(target, offers, tails=memory)
        (row, _), *_ = next(call for call in calls_of("plain") if type(call[0][0]) is WriteRow)
        large = row.value._replace(data=bytes(20_000))
        row = replace(row, thread_id=str(number), checkpoint_id="z", value=large)
        write_offers(target, [(row, True)], tails=memory)
    assert [bool(memory.peek(str(number))) for number in range(4)] == [False, False, False, True]
