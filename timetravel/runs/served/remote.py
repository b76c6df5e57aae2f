"""A thread on its server: its runs, its state, and the claim on it.

All that differs between an Agent Server and Aegra in making a run is here. A run or an update that
timetravel makes has the mark of its own run in its metadata, and so have the checkpoints that it
writes. They are the same two tags as in a store (`formats.channels`).
"""

import datetime as dt
import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from urllib.parse import quote

from timetravel.errors import Conflict
from timetravel.formats.channels import CLAIM_TAG
from timetravel.formats.served import scratch_id
from timetravel.formats.store_claims import Claimant
from timetravel.sources.agent_servers.connection import Connection, ServerError

Json = dict[str, Any]

# Beside a run's mark: the fields that it edits. Aegra does not show a run's command.
EDITS_TAG = "timetravel_edits"
_PAGE = 100
_ACTIVE = ("pending", "running")
# What a server puts into a run's config itself, and what would act in the first caller's name.
_NOT_SENT = frozenset(
    {"thread_id", "run_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map", "cron_id"}
    | {"authorization", "cookie", "x-api-key", "x-service-key"}
)
_NOT_SENT_PREFIXES = ("__", "langgraph_", "timetravel_")
_SERVER_METADATA = ("graph_id", "assistant_id", "created_by", "run_attempt", "owner")


def _without_own(given: Any) -> Json:
    return {
        name: value
        for name, value in (given or {}).items()
        if name.lower() not in _NOT_SENT and not name.startswith(_NOT_SENT_PREFIXES)
    }


def _moment(text: str) -> dt.datetime:
    moment = dt.datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or dt.UTC)


@dataclass(frozen=True, slots=True)
class RemoteRun:
    """One of the server's runs. Its times are by the server's clock."""

    data: Json = field(repr=False)
    on_aegra: bool
    # Only the thread's status tells this of Aegra's last run, if it streamed no values.
    thread_waits: bool = False

    @property
    def id(self) -> str:
        return str(self.data["run_id"])

    @property
    def status(self) -> str:
        return str(self.data["status"])

    @property
    def created_at(self) -> dt.datetime:
        return _moment(self.data["created_at"])

    @property
    def active(self) -> bool:
        return self.status in _ACTIVE

    @property
    def broke_off(self) -> bool:
        """Whether it raised or was stopped. Aegra calls a pause and a cancellation alike."""
        if self.on_aegra and self.status == "interrupted":
            return not (self.data.get("output") or self.thread_waits)
        return not self.active and self.status != "success"

    def overlaps(self, other: "RemoteRun") -> bool:
        """Whether the server ran the two at once. An Agent Server queues or rejects the second."""
        first, second = sorted((self, other), key=lambda run: run.created_at)
        return self.on_aegra and (
            first.active or _moment(first.data["updated_at"]) > second.created_at
        )

    @property
    def _given(self) -> Json:
        return self.data if self.on_aegra else self.data.get("kwargs") or {}

    @property
    def _config(self) -> Json:
        return self._given.get("config") or {}

    @property
    def _metadata(self) -> Json:
        return self._config.get("metadata") or {}

    @property
    def token(self) -> str:
        """The token in its mark, if some dashboard made it."""
        return str(self._metadata.get(CLAIM_TAG) or "")

    @property
    def has_input(self) -> bool:
        return self._given.get("input") is not None

    @property
    def shows_its_config(self) -> bool:
        return "config" in self._given

    @property
    def edited(self) -> set[str] | None:
        """The fields that its command set, or None where that is not known."""
        if self.token:
            return set(self._metadata.get(EDITS_TAG) or ())
        if self.on_aegra:
            return None
        return set(dict((self._given.get("command") or {}).get("update") or ()))

    @property
    def user(self) -> str:
        """Who an Agent Server ran it as. Aegra lets nobody but a thread's owner make a run."""
        configurable = {} if self.on_aegra else self._config.get("configurable") or {}
        return str(configurable.get("langgraph_auth_user_id") or "")

    @property
    def headers(self) -> Json:
        """The request's headers that an Agent Server handed to the graph."""
        configurable = {} if self.on_aegra else self._config.get("configurable") or {}
        context = self._given.get("context") or {}
        return {k: v for k, v in configurable.items() if k.startswith("x-") and k not in context}

    def settings(self, thread_metadata: Json) -> Json:
        """What its caller passed, as the body of a request for another such run.

        Neither server lets a run inherit any of this from the one that paused.
        """
        context = _without_own(self._given.get("context"))
        stored = self._config.get("configurable") or {}
        config = {
            name: value
            for name, value in self._config.items()
            if name in ("recursion_limit", "max_concurrency", "tags", "run_name")
        }
        config["metadata"] = {
            name: value
            for name, value in _without_own(self._metadata).items()
            if self.on_aegra or not (name in _SERVER_METADATA or thread_metadata.get(name) == value)
        }
        body: Json = {"assistant_id": self.data["assistant_id"], "config": config}
        if self.on_aegra:
            config["configurable"] = _without_own(stored)
            return body | {"context": context}
        # An Agent Server takes only one of the two, and copies it to the other. From a context,
        # it copies only what the graph declares.
        if context.keys() <= stored.keys():
            config["configurable"] = context
        else:
            body["context"] = context
        passed = ("interrupt_before", "interrupt_after", "webhook")
        return body | {name: self._given[name] for name in passed if self._given.get(name)}


class RemoteThread:
    """One thread, through a connection. Each method raises ServerError if its request fails."""

    def __init__(self, connection: Connection, thread_id: str) -> None:
        self.connection, self.thread_id = connection, thread_id
        self._http: Any = connection.client.http
        self._path = f"/threads/{quote(thread_id, safe='')}"

    @property
    def on_aegra(self) -> bool:
        return self.connection.info.is_aegra

    def record(self) -> Json:
        """The server's own record of the thread, with its `status` and `metadata`."""
        return dict(self._http.get(self._path))

    def state(self, checkpoint_id: str = "") -> Json:
        """The live state with finished tasks' results, or a checkpoint's without them."""
        at = f"/{quote(checkpoint_id, safe='')}" if checkpoint_id else ""
        return dict(self._http.get(f"{self._path}/state{at}"))

    def runs(self) -> Iterator[RemoteRun]:
        """Its runs, newest first. Pages are fetched as they are needed."""
        for offset in count(0, _PAGE):
            page = self._http.get(f"{self._path}/runs", params={"limit": _PAGE, "offset": offset})
            page = sorted(page, key=lambda data: _moment(data["created_at"]), reverse=True)
            for at, data in enumerate(page, offset):
                unclear = self.on_aegra and not at and data["status"] == "interrupted"
                waits = unclear and self.record()["status"] == "interrupted"
                yield RemoteRun(data, self.on_aegra, waits)
            if len(page) < _PAGE:
                return

    def run(self, run_id: str) -> RemoteRun:
        return RemoteRun(self._http.get(f"{self._path}/runs/{run_id}"), self.on_aegra)

    def takes_an_answer(self) -> bool:
        """Aegra takes none after a run has broken off, until another has asked the question."""
        return not self.on_aegra or self.record()["status"] == "interrupted"

    def start(self, settings: Json, command: Json, mark: Json) -> RemoteRun:
        """Make a run that goes on from the head. It names no checkpoint, since a server would run
        that one's step again even after the thread had moved on."""
        edits = {EDITS_TAG: sorted(command["update"])} if command.get("update") else {}
        config = settings["config"] | {"metadata": settings["config"]["metadata"] | mark | edits}
        body = settings | {"config": config, "multitask_strategy": "reject", "durability": "sync"}
        if command:
            body["command"] = command
        elif self.on_aegra:  # which wants an input, a command or a checkpoint
            body["checkpoint"] = {"checkpoint_ns": ""}
        return RemoteRun(self._http.post(f"{self._path}/runs", json=body), self.on_aegra)

    def cancel(self, run: RemoteRun) -> None:
        """Stop a run and keep what it has written. The other way, `rollback`, would delete that."""
        how = {"wait": 0, "action": "interrupt"}
        try:
            self._http.post(f"{self._path}/runs/{run.id}/cancel", json=None, params=how)
        except ServerError as error:
            if error.status not in (404, 409):  # it has just ended
                raise

    def update(self, values: Json | None, as_node: str, mark: Json | None = None) -> None:
        """Write a checkpoint as if from a node. Both servers put the mark into its metadata."""
        place = {"checkpoint": {"checkpoint_ns": "", **mark}} if mark else {}
        self._http.post(f"{self._path}/state", json={"values": values, "as_node": as_node} | place)

    def drawing(self, assistant_id: str) -> Json:
        """The `nodes` and `edges` of an assistant's graph."""
        return dict(self._http.get(f"/assistants/{assistant_id}/graph"))

    def create(self, metadata: Json) -> None:
        body = {"thread_id": self.thread_id, "metadata": metadata, "if_exists": "raise"}
        self._http.post("/threads", json=body)

    def delete(self) -> None:
        """Delete one of timetravel's own threads. Left behind, it does no harm."""
        with suppress(ServerError):
            self._http.delete(self._path)

    @contextmanager
    def scratch(self) -> Iterator["RemoteThread"]:
        """An empty thread of the same graph, on which no run is ever made."""
        known = self.record()["metadata"]
        scratch = RemoteThread(self.connection, scratch_id(secrets.token_hex(16)))
        try:
            scratch.create({name: known.get(name) for name in ("graph_id", "assistant_id")})
            yield scratch
        finally:
            scratch.delete()

    def own_user(self) -> str:
        """Who the source's headers are to the server. No route says so, but a checkpoint does."""
        with self.scratch() as scratch:
            scratch.update(None, "__end__")
            return str((scratch.state().get("metadata") or {}).get("user_id") or "")


class ServerClaim:
    """A claim on a thread, which every dashboard takes before it checks the thread and sends a run.

    It is an empty thread whose ID follows from the claimed one's. A server makes only one thread
    of an ID, and that is the only compare-and-set in its API. The claim is deleted once the server
    has the run, which then keeps others away by itself.

    One that stays for too long is not taken from its holder. The next number is taken beside it.
    """

    def __init__(self, thread: RemoteThread, claimant: Claimant) -> None:
        self._thread, self._claimant = thread, claimant
        self._number = 0
        self.holder: Claimant | None = None  # who was in the way at the last try

    def _numbered(self, number: int) -> RemoteThread:
        named = f"claim {number} {self._thread.thread_id}".encode(errors="replace")
        return RemoteThread(self._thread.connection, scratch_id(hashlib.sha256(named).hexdigest()))

    def _holder_of(self, claim: RemoteThread) -> Claimant:
        try:
            said = claim.record()["metadata"]
        except ServerError as error:
            if error.status not in (403, 404):  # it is released by now, or another user's
                raise
            said = {}
        return Claimant(str(said.get(CLAIM_TAG, "")), str(said.get("by", "somebody"))[:200])

    def try_to_take(self) -> bool:
        """Whether this run has the claim now.

        An Agent Server that lets the source make no thread still rejects a second run at once.
        """
        claim, self.holder = self._numbered(self._number), None
        try:
            claim.create({CLAIM_TAG: self._claimant.token, "by": self._claimant.name})
        except ServerError as error:
            if error.status == 409 or error.may_have_acted:
                self.holder = self._holder_of(claim)
                if error.status != 409 and not self.holder.token:
                    raise
                return self.holder.token == self._claimant.token
            if error.status not in (400, 403, 422):
                raise
            if self._thread.on_aegra:
                raise Conflict(
                    "Aegra runs two resumes of a thread at once, so timetravel first claims it by "
                    f"making an empty thread. Let the source's user make threads. {error}"
                ) from None
        return True

    def pass_over(self) -> None:
        """Give up on the present holder, and try for the next number."""
        self._number += 1

    def release(self) -> None:
        """Delete the claim, and those that it passed over."""
        for number in range(self._number + 1):
            self._numbered(number).delete()

    def release_if_own(self) -> None:
        """Release it after a restart, when the number that it had is not known."""
        with suppress(ServerError):
            while (holder := self._holder_of(self._numbered(self._number))).token:
                if holder.token == self._claimant.token:
                    self.release()
                    return
                self._number += 1
