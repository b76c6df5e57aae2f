from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import pytest
from langgraph.config import get_config, get_store
from langgraph.runtime import get_runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph_sdk.runtime import ServerRuntime

from tests.runner.harness import RUN_ID, Thread, wire
from tests.runner.payments import TEN, Payment, gated


@dataclass
class Context:
    bank: str
    fee: int = 1


def paying(node=lambda state: {"note": repr(get_runtime().context)}):
    return wire(Payment, {"pay": node}, context_schema=Context).compile(interrupt_before=["pay"])


def test_business_metadata_is_restored_but_never_the_run_id(store):
    seen = {}
    thread = Thread(store, gated(lambda state: seen.update(get_config())))
    job = thread.invoke(TEN, metadata={"order": "A1", "run_id": "r1"}).job()
    job.metadata["run_id"] = "r1"
    assert thread.run(job).status == "succeeded"
    assert seen["configurable"]["order"] == seen["metadata"]["order"] == "A1"
    metadata = thread.state.metadata
    assert (metadata["order"], metadata["timetravel_run"]) == ("A1", RUN_ID)
    assert "run_id" not in metadata


def test_context_is_built_from_metadata_and_its_defaults_are_pointed_out(sqlite_store):
    thread = Thread(sqlite_store, paying()).invoke(TEN, metadata={"bank": "DNB"})
    assert "defaults of 'fee'" in thread.decide(context_defaults=["fee"]).rehearsal.notes[0]
    assert thread.values["note"] == "Context(bank='DNB', fee=1)"


def test_missing_context_stops_a_resume_but_not_a_save(sqlite_store):
    thread = Thread(sqlite_store, paying()).invoke(TEN)
    assert "needs bank" in thread.refusal().error
    assert thread.preview().status == "refused"
    thread.decide(action="save", edits={"amount": 5})
    assert thread.values["amount"] == 5


def plain_hook(*, thread_id, metadata, state):
    return {"context": Context(f"{thread_id} {metadata['order']}", state["amount"])}


async def async_hook(**given):
    return plain_hook(**given)


@contextmanager
def managed_hook(**given):
    yield plain_hook(**given)


@asynccontextmanager
async def async_managed_hook(**given):
    yield plain_hook(**given)


@pytest.mark.parametrize("hook", [plain_hook, async_hook, managed_hook, async_managed_hook])
def test_a_hook_supplies_context_from_the_edited_state(sqlite_store, hook):
    thread = Thread(sqlite_store, paying(), "t1", hook).invoke(TEN, metadata={"order": "A1"})
    thread.decide(edits={"amount": 5})
    assert thread.values["note"] == "Context(bank='t1 A1', fee=5)"


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"contxet": {}}, "unknown key 'contxet'"),
        (None, "not a dict"),
        ({"store": {}}, "must be a BaseStore"),
        ({"recursion_limit": 0}, "at least 1"),
        ({"configurable": {"checkpoint_id": "1"}}, "may not set checkpoint_id"),
        ({"configurable": {"thread_id": "another"}}, "may not set thread_id"),
    ],
)
def test_a_bad_hook_result_is_refused(sqlite_store, given, reason):
    thread = Thread(sqlite_store, gated(), hook=lambda **_: given).invoke(TEN)
    assert reason in thread.refusal().error


def test_a_hook_that_raises_is_a_refusal_with_its_traceback(sqlite_store):
    thread = Thread(sqlite_store, gated(), hook=lambda **_: 1 / 0).invoke(TEN)
    assert "ZeroDivisionError" in thread.refusal().traceback


def test_a_hook_that_swallows_a_failure_does_not_hide_it(sqlite_store):
    seen = []

    @contextmanager
    def hook(**_):
        try:
            yield {}
        except ZeroDivisionError as error:
            seen.append(error)

    thread = Thread(sqlite_store, gated(lambda state: 1 / 0), hook=hook).invoke(TEN)
    assert (thread.run(thread.job()).status, len(seen)) == ("failed", 1)


def test_a_hook_that_fails_to_close_does_not_undo_a_success(sqlite_store):
    @contextmanager
    def hook(**_):
        yield {}
        raise OSError("cannot close")

    thread = Thread(sqlite_store, gated(), hook=hook).invoke(TEN)
    outcome = thread.run(thread.job())
    assert (outcome.status, "cannot close" in outcome.warnings[0]) == ("succeeded", True)


def test_a_node_that_needs_a_store_runs_only_with_one(sqlite_store):
    def raw(state, *, store: BaseStore):
        store.put(("paid",), "1", {"limit": get_config()["recursion_limit"]})

    memory = InMemoryStore()
    thread = Thread(sqlite_store, gated(raw)).invoke(TEN)
    assert "needs a store" in thread.refusal().error
    thread.load(thread.graph, lambda **_: {"store": memory, "recursion_limit": 9})
    thread.decide()
    assert memory.get(("paid",), "1").value == {"limit": 9}


def test_a_factory_builds_the_running_graph_from_what_the_hook_gave(sqlite_store):
    memory = InMemoryStore()

    def factory(config, runtime: ServerRuntime):
        running = runtime.execution_runtime
        note = running and f"{config['configurable']['region']} {running.context.bank}"
        return paying(lambda state: {"note": f"{note} {get_store() is memory}"})

    thread = Thread(sqlite_store, paying()).invoke(TEN)
    given = {
        "context": {"bank": "DNB", "fee": 2},
        "configurable": {"region": "eu"},
        "store": memory,
    }
    thread.load(factory, lambda **_: given)
    thread.decide()
    assert thread.values["note"] == "eu DNB True"
