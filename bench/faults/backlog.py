"""A further store with a long history, for the workers to read while decisions go on."""

import copy

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.types import Command

from . import graphs
from .servers import Postgres

THREADS = 2000
COPY = """
INSERT INTO {table}
SELECT (jsonb_populate_record(t, jsonb_build_object('thread_id', 'old-' || n))).*
FROM {table} t, generate_series(2, {threads}) n
"""


def make_backlog(server: Postgres, name: str) -> int:
    """Fills a new database with copies of one declined payment. Returns how many checkpoints."""
    server.query(f"CREATE DATABASE {name}")
    with PostgresSaver.from_conn_string(server.url.replace("/postgres?", f"/{name}?")) as saver:
        saver.setup()
        graph = copy.copy(graphs.asking)
        graph.checkpointer = saver
        config: RunnableConfig = {"configurable": {"thread_id": "old-1"}}
        graph.invoke({"amount": 1}, config)
        graph.invoke(Command(resume=False), config)
        for table in ("checkpoints", "checkpoint_blobs", "checkpoint_writes"):
            saver.conn.execute(COPY.format(table=table, threads=THREADS))
        return int(saver.conn.execute("SELECT count(*) FROM checkpoints").fetchone()["count"])
