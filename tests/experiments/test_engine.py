"""The engine alone, on an archive's rows: real agents, and encrypted threads."""

import asyncio
import copy
from dataclasses import replace

from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from tests.experiments import graphs
from tests.experiments.support import before
from timetravel.archive.history import ArchivedHistory
from timetravel.experiments.jobs import fork_job, guards_with_recordings
from timetravel.formats.rows import CheckpointRow
from timetravel.formats.values import plain
from timetravel.runner.fork import run_fork
from timetravel.runner.loader import LoadedGraph
from timetravel.runner.protocol.forks import Fork, Guards
from timetravel.runner.protocol.jobs import GraphSpec


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def agent():
    call = AIMessage("", tool_calls=[{"name": "refund", "args": {"amount": 10}, "id": "call-1"}])
    return create_agent(Scripted(messages=iter([call, "Done.", "Done."])), [graphs.refund])


def run(graph, job, send=None):
    return asyncio.run(run_fork(LoadedGraph(GraphSpec("graph", "", ""), graph), job, None, send))


def test_an_agents_scheduled_call_is_edited_only_as_if_by_its_model(experiments):
    graph = agent()
    experiments.app.invoke(graph, "t-1", {"messages": [("user", "Refund me")]})
    experiments.sync()
    thread = experiments.thread()
    key = before(thread, "tools").key
    job = fork_job(thread, key, thread_id="e", guards=guards_with_recordings("", thread, key))
    replay = run(graph, job)
    assert (replay.ending, replay.values["messages"][2]["content"]) == ("done", "sent 10")

    messages = copy.deepcopy(plain(ArchivedHistory(thread).state(key).values["messages"]))
    messages[1]["tool_calls"][0]["args"]["amount"] = 99
    edit = Fork(edits={"messages": messages})
    refused = run(graph, replace(job, fork=edit))
    assert (refused.status, refused.field) == ("refused", "edits.messages")
    held = run(graph, replace(job, fork=replace(edit, as_node="model")))
    assert [(call.name, call.arguments) for call in held.blocked] == [("refund", {"amount": 99})]
    assert experiments.app.payments() == ["refunded 10"]


def test_what_an_experiment_on_an_encrypted_thread_saves_is_encrypted(experiments, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 32)
    experiments.app.saver.serde = EncryptedSerializer.from_pycryptodome_aes()
    experiments.app.invoke(graphs.paying, "t-1", {"amount": 1, "seen": "in confidence"})
    experiments.sync()
    thread, sent = experiments.thread(), []
    guards = Guards(["pay"], safe_nodes=["price"])
    job = fork_job(thread, before(thread, "price").key, thread_id="e", guards=guards)
    outcome = run(graphs.paying, job, sent.extend)
    assert (outcome.ending, outcome.values["seen"]) == ("held", "in confidence")
    stored = [outcome.memory, outcome.stored_blocked]
    for row, _ in sent:
        stored += row.blobs.values() if isinstance(row, CheckpointRow) else [row.value]
    assert len(stored) > 5
    assert all(value.codec.endswith("+aes") for value in stored)
