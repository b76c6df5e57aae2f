"""A user's application: plain LangGraph on an official saver, knowing nothing of timetravel."""

import copy
import json
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from tests.support import bank

REPOSITORY = Path(__file__).parents[2]

on_both_stores = pytest.mark.parametrize(
    "app", ["sqlite", "postgres"], indirect=True, ids=["sqlite-store", "postgres-store"]
)


class Application(ExitStack):
    def __init__(self, address, folder):
        super().__init__()
        self.address, self.folder = address, folder
        self.is_postgres = address.startswith("postgresql")
        kind = PostgresSaver if self.is_postgres else SqliteSaver
        self.saver = self.enter_context(kind.from_conn_string(address))
        if not self.is_postgres:
            self.saver.conn.execute("PRAGMA synchronous=OFF")
        self.saver.setup()

    def graph(self, graph):
        bound = copy.copy(getattr(bank, graph) if isinstance(graph, str) else graph)
        bound.checkpointer = self.saver
        return bound

    def config(self, thread_id, **metadata):
        configurable = {"thread_id": thread_id, "folder": str(self.folder)}
        return {"configurable": configurable, "metadata": metadata}

    def invoke(self, graph, thread_id, value, **options):
        return self.graph(graph).invoke(value, self.config(thread_id), durability="sync", **options)

    def start(self, graph, thread_id="t-1", **values):
        defaults = {"amount": Decimal("250.00"), "risk_score": 0.1, "urgent": False}
        config = self.config(thread_id, order_id="ORD-7", api_key="sk-planted-secret")
        return self.graph(graph).invoke(defaults | values, config, durability="sync")

    def state(self, graph, thread_id="t-1"):
        return self.graph(graph).get_state(self.config(thread_id))

    def payments(self):
        ledger = self.folder / "ledger"
        return ledger.read_text().splitlines() if ledger.exists() else []

    def rows(self):
        """All that the store holds, to show that something did not write to it."""
        tables = ["checkpoint_writes", "checkpoint_blobs"] if self.is_postgres else ["writes"]
        found = [self.execute(f"SELECT * FROM {table}") for table in ("checkpoints", *tables)]
        return sorted(repr(row) for rows in found for row in rows)

    def execute(self, statement, *values):
        marked = statement.replace("?", "%s") if self.is_postgres else statement
        cursor = self.saver.conn.execute(marked, values or ())
        rows = None if cursor.description is None else cursor.fetchall()
        self.saver.conn.commit()
        return rows

    def langgraph_json(self):
        graphs = {name: f"tests.support.bank:{name}" for name in bank.GRAPHS}
        path = self.folder / "langgraph.json"
        path.write_text(json.dumps({"dependencies": [str(REPOSITORY)], "graphs": graphs}))
        return str(path)
