from typing import Annotated

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Overwrite, interrupt
from typing_extensions import TypedDict

from tests.archive.reading import head, ingest, report
from tests.support.apps import on_both_stores
from timetravel.formats.history import INCOMPLETE, RECONSTRUCTED


def extend(log, writes):
    return [*log, *(item for write in writes for item in write)]


def ledger(app, frequency=100):
    class State(TypedDict, total=False):
        log: Annotated[list, DeltaChannel(extend, snapshot_frequency=frequency)]
        mode: str

    def check(state):
        if state.get("mode") == "ask":
            return {"log": [interrupt("Sure?")]}
        return {"log": Overwrite(["reset"]) if state.get("mode") == "reset" else ["checked"]}

    steps = [("check", check), ("book", lambda state: {"log": ["booked"]})]
    return app.graph(StateGraph(State).add_sequence(steps).add_edge(START, "check").compile())


@on_both_stores
@pytest.mark.parametrize("frequency", [4, 100])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_each_value_is_what_the_graph_itself_reads(db, app, durability, frequency):
    graph, config = ledger(app, frequency), app.config("t-1")
    for value in ({"log": ["a"]}, {"mode": "reset"}, {"log": ["b"], "mode": "ask"}):
        graph.invoke(value, config, durability=durability)
    graph.update_state(config, {"log": ["edit"]})
    graph.invoke(None, config, durability=durability)
    graph.invoke(Command(resume="yes"), config, durability=durability)
    graph.update_state(config, {"mode": ""})
    old = list(graph.get_state_history(config))[3].config
    graph.invoke(None, graph.update_state(old, {"mode": ""}), durability=durability)
    graph.invoke({"log": ["c"]}, config, durability=durability)
    ingest(app.address)
    shown = {found["id"]: found for found in report()["checkpoints"]}
    for state in graph.get_state_history(config):
        found = shown[state.config["configurable"]["checkpoint_id"]]
        assert found["values"].get("log", []) == state.values.get("log", []), state.metadata
        assert found.get("notes", {}).get("log") in (None, RECONSTRUCTED)
    assert any("notes" in found for found in shown.values())


@on_both_stores
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_value_whose_ancestors_are_missing_says_so(db, app, durability):
    for _ in range(2):
        ledger(app).invoke({"log": ["a"]}, app.config("t-1"), durability=durability)
    last = "(SELECT max(checkpoint_id) FROM checkpoints)"
    app.execute(f"DELETE FROM checkpoints WHERE checkpoint_id < {last}")
    ingest(app.address)
    assert (head()["notes"], head()["types"]) == ({"log": INCOMPLETE}, {"/log": "unreadable"})


@on_both_stores
def test_a_value_whose_writes_are_missing_says_so(db, app):
    ledger(app).invoke({"log": ["a"]}, app.config("t-1"), durability="sync")
    table = "checkpoint_writes" if app.is_postgres else "writes"
    first = f"(SELECT min(checkpoint_id) FROM {table})"
    app.execute(f"DELETE FROM {table} WHERE checkpoint_id = {first}")
    ingest(app.address)
    assert head()["values"] == {"log": ["checked", "booked"]}
    assert head()["notes"] == {"log": INCOMPLETE}
