"""The other side of each backend, as the contract test drives it.

A peer runs the graphs `nested`, `form` and `signoff`, and reads them back without timetravel. Its
store may be shared with other tests, so a test looks only at the threads that it started.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import pytest
from langgraph.types import Command

from tests.archive.reading import ingest
from tests.support.servers import free_port

PASSWORD = "hunter2-planted"


class Step(NamedTuple):
    """A checkpoint: its parent's ID, its state, the nodes that follow, and those that raised."""

    parent_id: str | None
    values: dict
    next: list
    failed: list

    @classmethod
    def of(cls, parent_id, values, following, failed):
        """A graph shows a list that nothing has written to as empty, and a store does not."""
        written = {name: value for name, value in values.items() if value != []}
        return cls(parent_id, written, sorted(following), sorted(failed))


class Peer(ABC):
    kind: str  # of the source that it is attached as
    address: str

    def attach(self):
        return ingest(self.address)

    @abstractmethod
    def start(self, graph):
        """The ID of a new thread, which waits at its first question."""

    @abstractmethod
    def answer(self, thread_id, value):
        """Resumes the thread as its own application would, until it pauses or ends."""

    @abstractmethod
    def fail(self, thread_id):
        """Approves the payment of a `nested` thread, which then raises."""

    @abstractmethod
    def branch(self, thread_id, checkpoint_id):
        """Makes a new child of a root checkpoint, in which `note` is "edited"."""

    @abstractmethod
    def delete(self, thread_id): ...

    @abstractmethod
    def history(self, thread_id):
        """The `Step` of each namespace and checkpoint ID, subgraphs included."""

    @abstractmethod
    def questions(self, thread_id):
        """The values of the interrupts at which the thread waits."""

    @abstractmethod
    def contents(self, thread_id):
        """As much of the store as can be compared, to show that nothing wrote to it."""

    @abstractmethod
    def wrong_addresses(self):
        """Addresses on loopback that lead to no store. Those that can, hold `PASSWORD`."""


class SaverPeer(Peer):
    """An application on one of LangGraph's savers."""

    def __init__(self, kind, app):
        self.kind, self.app, self.address, self._graphs = kind, app, app.address, {}

    def start(self, graph):
        self._graphs[thread_id := f"t-{len(self._graphs)}"] = graph
        self.app.start(graph, thread_id, amount=250)
        return thread_id

    def answer(self, thread_id, value):
        self.app.invoke(self._graphs[thread_id], thread_id, Command(resume=value))

    def fail(self, thread_id):
        (sign := self.app.folder / "fail").touch()
        with pytest.raises(ConnectionError):
            self.answer(thread_id, True)
        sign.unlink()

    def branch(self, thread_id, checkpoint_id):
        self._graph(thread_id).update_state(_at(thread_id, "", checkpoint_id), {"note": "edited"})

    def delete(self, thread_id):
        self.app.saver.delete_thread(thread_id)

    def history(self, thread_id):
        stored = list(self.app.saver.list(self.app.config(thread_id)))
        steps = {}
        for ns in {saved.config["configurable"]["checkpoint_ns"] for saved in stored}:
            for state in self._graph(thread_id).get_state_history(_at(thread_id, ns)):
                steps[ns, state.config["configurable"]["checkpoint_id"]] = Step.of(
                    state.parent_config and state.parent_config["configurable"]["checkpoint_id"],
                    state.values,
                    [task.name for task in state.tasks],
                    [task.name for task in state.tasks if task.error],
                )
        return steps

    def questions(self, thread_id):
        state = self.app.state(self._graphs[thread_id], thread_id)
        return [question.value for question in state.interrupts]

    def contents(self, thread_id):
        return self.app.rows()

    def wrong_addresses(self):
        if self.kind == "sqlite":
            (notes := self.app.folder / "notes.txt").write_text("Not a database. " * 100)
            return [str(self.app.folder / "missing.sqlite"), str(notes), str(self.app.folder)]
        scheme = self.address.partition("://")[0]
        place = self.address.partition("://")[2].rpartition("@")[2]
        hurry = "?serverSelectionTimeoutMS=100" if self.kind == "mongodb" else ""
        return [
            f"{scheme}://nobody:{PASSWORD}@{place}",
            f"{scheme}://nobody:{PASSWORD}@127.0.0.1:{free_port()}/closed{hurry}",
            f"{scheme}://nobody:p/{PASSWORD}@{PASSWORD}@{place}",
        ]

    def _graph(self, thread_id):
        return self.app.graph(self._graphs[thread_id])


def _at(thread_id, ns, checkpoint_id=None):
    pinned = {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, **pinned}}


class ServerPeer(Peer):
    """An application on `langgraph dev` or Aegra, which is asked through its raw API."""

    kind = "agent_server"

    def __init__(self, server):
        self.server, self.address, self._graphs = server, server.url, {}

    def start(self, graph):
        self._graphs[thread_id := self.server.start(graph)] = graph
        return thread_id

    def answer(self, thread_id, value):
        self.server.run(thread_id, self._graphs[thread_id], command={"resume": value})

    def fail(self, thread_id):
        with self.server.fault("fail", thread_id):
            self.answer(thread_id, True)

    def branch(self, thread_id, checkpoint_id):
        edit = {"values": {"note": "edited"}, "checkpoint_id": checkpoint_id}
        self.server.call("POST", f"/threads/{thread_id}/state", edit)

    def delete(self, thread_id):
        self.server.call("DELETE", f"/threads/{thread_id}")

    def history(self, thread_id, ns=""):
        steps, asked = {}, {"limit": 1000, "checkpoint": {"checkpoint_ns": ns}}
        for state in self.server.call("POST", f"/threads/{thread_id}/history", asked):
            steps[ns, state["checkpoint_id"]] = Step.of(
                state["parent_checkpoint_id"],
                state["values"],
                [task["name"] for task in state["tasks"]],
                [task["name"] for task in state["tasks"] if task["error"]],
            )
            for task in state["tasks"]:
                inner = f"{ns}|{task['name']}:{task['id']}".removeprefix("|")
                steps |= self.history(thread_id, inner)
        return steps

    def questions(self, thread_id):
        return [question["value"] for question in self.server.state(thread_id)["interrupts"]]

    def contents(self, thread_id):
        thread = self.server.call("GET", f"/threads/{thread_id}")
        return thread, self.server.state(thread_id), self.server.runs(thread_id)

    def wrong_addresses(self):
        place = self.address.removeprefix("http://")
        return [
            f"http://nobody:{PASSWORD}@127.0.0.1:{free_port()}",
            f"https://nobody:{PASSWORD}@{place}",
            f"http://nobody:{PASSWORD}@{place}/docs",
            f"http://nobody:p/{PASSWORD}@{PASSWORD}@{place}",
            f"{self.address}?key={PASSWORD}",
        ]
