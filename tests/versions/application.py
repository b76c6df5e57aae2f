"""An application for any LangGraph version. As a program, it acts on each line of its input.

A line is the JSON of `act`'s arguments, and is answered by one line. It uses nothing of timetravel.
"""

import asyncio
import copy
import json
import os
import sys
import traceback
from contextlib import asynccontextmanager, contextmanager
from pkgutil import resolve_name
from urllib.parse import urlsplit

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.types import Command
from pydantic import BaseModel


@contextmanager
def saver_at(address, serde=None):
    if address.startswith("mongodb"):
        from langgraph.checkpoint.mongodb import MongoDBSaver

        with MongoDBSaver.from_conn_string(address, urlsplit(address).path[1:]) as saver:
            saver.serde = serde or saver.serde
            yield saver
        return
    if address.startswith("postgresql"):
        from langgraph.checkpoint.postgres import PostgresSaver as Saver
    else:
        from langgraph.checkpoint.sqlite import SqliteSaver as Saver
    with Saver.from_conn_string(address) as saver:
        if not address.startswith("postgresql"):
            saver.conn.execute("PRAGMA synchronous=OFF")
        saver.serde = serde or saver.serde
        saver.setup()
        yield saver


@asynccontextmanager
async def async_saver_at(address, serde=None):
    if address.startswith("postgresql"):
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver as Saver
    else:
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver as Saver
    async with Saver.from_conn_string(address) as saver:
        saver.conn.is_alive = lambda: True  # older savers ask, and aiosqlite 0.22 cannot say
        saver.serde = serde or saver.serde
        yield saver


def bound_to(graph, saver):
    bound = copy.copy(graph)
    bound.checkpointer = saver
    return bound


def run(graph, config, value, mode="sync", **options):
    options = {"durability": "sync", **options}
    if mode == "sync":
        return graph.invoke(value, config, **options)

    async def arun():
        async with async_saver_at(graph.address, graph.checkpointer.serde) as saver:
            return await bound_to(graph, saver).ainvoke(value, config, **options)

    return asyncio.run(arun())


def answer(graph, config, value, **options):
    return run(graph, config, Command(resume=value), **options)


def update(graph, config, values, as_node=None):
    graph.update_state(config, values, as_node=as_node)


def write(graph, config, task_id, channel, value):
    graph.checkpointer.put_writes(graph.get_state(config).config, [(channel, value)], task_id)


def read(graph, config):
    """Older versions leave a task that has had one answer out of `next`, so that is not used."""
    state, saved = graph.get_state(config), graph.checkpointer.get_tuple(config)
    writes = saved.pending_writes if saved else []
    finished = {task for task, channel, _ in writes if channel not in WRITES_IDX_MAP}
    waiting = [task for task in state.tasks if task.id not in finished]
    return {
        "values": state.values,
        "next": [task.name for task in waiting],
        "questions": [asked.value for task in waiting for asked in task.interrupts],
        "ids": [asked.id for task in waiting for asked in task.interrupts],
    }


def forms(graph, config):
    """Of each checkpoint, newest first: its format, and whether a serializer has signed it."""
    saved = [found.checkpoint for found in graph.checkpointer.list(config)]
    return [[one["v"], one.get("signed") == one["id"]] for one in saved]


def history(graph, config):
    return [{"values": past.values, "next": past.next} for past in graph.get_state_history(config)]


def act(verb, target, address, config, arguments, options, serde):
    """`verb` is a function here, or "module:function". It is given the graph and the config."""
    graph = resolve_name(target)
    serde = resolve_name(serde)(config) if serde else getattr(graph.checkpointer, "serde", None)
    with saver_at(address, serde) as saver:
        bound = bound_to(graph, saver)
        bound.address = address
        function = resolve_name(verb) if ":" in verb else globals()[verb]
        return function(bound, config, *arguments, **options)


def plain(value):
    """A message becomes [type, content], another model a dict, and anything else its repr."""
    if isinstance(value, BaseMessage):
        return [value.type, value.content]
    return dict(value) if isinstance(value, BaseModel) else repr(value)


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a node prints is no reply
    for line in sys.stdin:
        try:
            reply = json.dumps({"result": act(*json.loads(line))}, default=plain)
        except Exception:
            reply = json.dumps({"error": traceback.format_exc()})
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    serve()
