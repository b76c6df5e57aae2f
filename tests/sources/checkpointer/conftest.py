import copy
from decimal import Decimal

import pytest

import timetravel
from tests.support import bank


@pytest.fixture
def saver(archive):
    with timetravel.Checkpointer() as opened:
        yield opened


@pytest.fixture
def bind(saver):
    def bound(graph, on=saver):
        graph = copy.copy(getattr(bank, graph) if isinstance(graph, str) else graph)
        graph.checkpointer = on
        return graph

    return bound


@pytest.fixture
def config(tmp_path):
    return lambda thread_id="t-1", **more: {
        "configurable": {"thread_id": thread_id, "folder": str(tmp_path), **more}
    }


@pytest.fixture
def transfer():
    return {"amount": Decimal("250.00"), "risk_score": 0.1}
