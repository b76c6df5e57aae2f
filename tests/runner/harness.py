"""A thread on a real store, driven as its application would and decided as the executor would."""

import asyncio
import copy
import sqlite3
import uuid
from collections import Counter
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import psycopg
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph

from timetravel.formats.channels import application_metadata
from timetravel.formats.history import History
from timetravel.formats.rows import CheckpointRow, Encoded, Key, WriteRow
from timetravel.formats.status import read_standing
from timetravel.formats.store_claims import Claimant
from timetravel.runner.event_loops import drive
from timetravel.runner.live_jobs import carry_out, preview
from timetravel.runner.loader import LoadedGraph
from timetravel.runner.protocol.jobs import GraphSpec, LiveJob, Pause
from timetravel.runner.savers.stores import open_store

RUN_ID = 7
# How often each node has started in the current test.
runs = Counter()


def counted(name, node):
    def run(state):
        runs[name] += 1
        return node(state)

    return run


def wire(schema, nodes, *edges, **options):
    """With no edges, the nodes form a chain. Subgraphs are added as they are."""
    builder = StateGraph(schema, **options)
    for name, node in nodes.items():
        plain = callable(node) and getattr(node, "__name__", "") != "raw"
        builder.add_node(name, counted(name, node) if plain else node)
    for source, target in edges or zip([START, *nodes], nodes, strict=False):
        builder.add_edge(source, target)
    return builder


class Sqlite:
    def __init__(self, path):
        self.address = str(path)

    @asynccontextmanager
    async def saver(self):
        async with AsyncSqliteSaver.from_conn_string(self.address) as saver:
            await saver.conn.execute("PRAGMA synchronous = OFF")
            yield saver

    def rows(self, thread_id):
        with closing(sqlite3.connect(self.address)) as db:
            db.row_factory = sqlite3.Row
            checkpoints, writes = (
                [
                    dict(row)
                    for row in db.execute(f"SELECT * FROM {t} WHERE thread_id=?", [thread_id])
                ]
                for t in ("checkpoints", "writes")
            )
        return [
            _checkpoint(
                row, Encoded(row["type"], row["checkpoint"]), Encoded("json", row["metadata"])
            )
            for row in checkpoints
        ], [_write(row, row["value"]) for row in writes]


class Postgres:
    def __init__(self, url):
        self.address = url

    def saver(self):
        return AsyncPostgresSaver.from_conn_string(self.address)

    def setup(self):
        async def run():
            async with self.saver() as saver:
                await saver.setup()

        asyncio.run(run())
        return self

    def rows(self, thread_id):
        with psycopg.connect(self.address, row_factory=psycopg.rows.dict_row) as db:
            checkpoints, blobs, writes = (
                db.execute(f"SELECT {columns} FROM {t} WHERE thread_id=%s", [thread_id]).fetchall()
                for t, columns in (
                    ("checkpoints", "*, checkpoint::text AS body, metadata::text AS meta"),
                    ("checkpoint_blobs", "*"),
                    ("checkpoint_writes", "*"),
                )
            )
        return [
            _checkpoint(
                row,
                Encoded("jsonb", row["body"].encode()),
                Encoded("jsonb", row["meta"].encode()),
                {
                    blob["channel"]: Encoded(blob["type"], blob["blob"] or b"")
                    for blob in blobs
                    if blob["checkpoint_ns"] == row["checkpoint_ns"]
                    and blob["version"]
                    == row["checkpoint"]["channel_versions"].get(blob["channel"])
                },
            )
            for row in checkpoints
        ], [_write(row, row["blob"]) for row in writes]


def _checkpoint(row, body, metadata, blobs=None):
    keys = ("thread_id", "checkpoint_ns", "checkpoint_id", "parent_checkpoint_id")
    return CheckpointRow(*(row[key] for key in keys), body, metadata, blobs or {})


def _write(row, data):
    keys = ("thread_id", "checkpoint_ns", "checkpoint_id", "task_id", "idx")
    value = Encoded(row["type"], data or b"")
    return WriteRow(*(row[key] for key in keys), row.get("task_path", ""), row["channel"], value)


class Rows(History):
    def __init__(self, checkpoints, writes):
        super().__init__({})
        self.checkpoints, self.all_writes = {row.key: row for row in checkpoints}, writes
        self.newest = {key.ns: key for key in sorted(self.checkpoints)}
        for key in self.checkpoints:
            self.shape(key.ns).learn(self.outline(key))

    def row(self, key):
        return self.checkpoints.get(key)

    def writes(self, key):
        return [write for write in self.all_writes if write.key == key]

    def subgraph_heads(self, key):
        return [head for head in self.newest.values() if self.outline(head).enclosing == key]


class Gate:
    """Lets everything through, and fails a write that comes before the start."""

    def __init__(self):
        self.starts = self.writes = 0
        self.stop, self.suspending = Future(), False
        self.claimant = Claimant(uuid.uuid4().hex, "run 7 of the test")

    async def start(self):
        self.starts += 1

    async def permit_write(self):
        assert self.starts == 1
        self.writes += 1

    def on_stop(self, stop):
        self.stop.add_done_callback(lambda _: stop())


class Thread:
    def __init__(self, store, graph, thread_id=None, hook=None, serde=None):
        self.store, self.graph, self.serde = store, graph, serde
        self.id = thread_id or uuid.uuid4().hex
        self.config = {"configurable": {"thread_id": self.id}}
        self.load(graph, hook)

    def load(self, source, hook=None):
        self.loaded = LoadedGraph(GraphSpec("test", "test:graph", "."), source, hook)

    async def owner(self, call):
        async with self.store.saver() as saver:
            saver.serde = self.serde or saver.serde
            bound = copy.copy(self.graph)
            bound.checkpointer = saver
            return await call(bound)

    async def ainvoke(self, value, metadata=None, **options):
        config = {**self.config, "metadata": metadata or {}}
        return await self.owner(lambda graph: graph.ainvoke(value, config, **options))

    def invoke(self, value, **options):
        asyncio.run(self.ainvoke(value, **options))
        return self

    @property
    def state(self):
        return asyncio.run(self.owner(lambda graph: graph.aget_state(self.config)))

    @property
    def values(self):
        return self.state.values

    def rows(self):
        checkpoints, writes = self.store.rows(self.id)
        return sorted(checkpoints, key=lambda row: row.key), sorted(writes, key=repr)

    def job(self, node=None, **decision):
        """For the question that `node` asks, or else the first question or breakpoint."""
        checkpoints, writes = self.rows()
        history = Rows(checkpoints, writes)
        standing = read_standing(history, history.newest[""])
        asked = [q for q in standing.questions if node in (None, q.task.name)]
        if asked:
            q = asked[0]
            task = (q.task.name, q.task.id, q.task.path)
            pause = Pause(
                "interrupt", *q.key, *task, q.interrupt.id, q.number, q.interrupt.digest, q.crashed
            )
        else:
            stops = [stop.key for stop in standing.stops if node in (None, *stop.before)]
            key = stops[0] if stops else Key(*standing.heads[-1])
            task = history.tasks(key)[0]
            pause = Pause("breakpoint", *key, task.name, task.id or "", task.path)
        metadata = application_metadata(history.outline(history.newest[""]).metadata)
        heads = dict(standing.heads)
        return LiveJob(RUN_ID, self.id, pause, heads, checkpoints, writes, metadata, **decision)

    def run(self, job, gate=None):
        return drive(carry_out(self.loaded, job, open_store(self.store.address), gate or Gate()))

    def preview(self, node=None, **decision):
        return drive(preview(self.loaded, self.job(node, **decision)))

    def decide(self, node=None, **decision):
        outcome = self.run(self.job(node, **decision))
        assert outcome.status == "succeeded", outcome.traceback or outcome.error
        assert outcome.warnings == ()
        return outcome

    def refusal(self, job=None, **decision):
        """Proves that the refused job neither started, nor ran a node, nor wrote a row."""
        gate, before = Gate(), (self.rows(), runs.copy())
        outcome = self.run(replace(job, **decision) if job else self.job(**decision), gate)
        assert outcome.status == "refused", outcome
        assert (gate.starts, self.rows(), runs) == (0, *before)
        assert "\n" not in outcome.error
        return outcome
