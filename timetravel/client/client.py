"""`Client`, which reads threads, experiments on them and acts on them, and what it returns.

State values are JSON data, masked as the token's pages would be.
"""

import dataclasses
import datetime as dt
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, TypeVar
from urllib.parse import parse_qs, urlencode, urlsplit
from uuid import UUID

from .http import ApiError, Dashboard, PushError, Unreachable

Json = dict[str, Any]
T = TypeVar("T")
RunStatus = Literal[
    "queued", "running", "succeeded", "failed", "refused", "cancelled", "timed_out", "unknown"
]


@dataclass(frozen=True, slots=True)
class Thread:
    """A thread. `id` is timetravel's key, and `thread_id` LangGraph's."""

    id: int
    thread_id: str
    source: str
    status: str
    head: str | None
    next: list[str]
    metadata: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A checkpoint. `nodes` made it and changed the fields in `changed`; `next` start from it."""

    id: str
    ns: str
    parent_id: str | None
    step: int | None
    source: str | None
    time: dt.datetime | None
    nodes: list[str]
    next: list[str]
    changed: list[str]


@dataclass(frozen=True, slots=True)
class State:
    checkpoint_id: str
    ns: str
    values: dict[str, Any]
    next: list[str]
    metadata: dict[str, Any]
    unreadable: str | None = None  # why `values` is empty, if it is not really


@dataclass(frozen=True, slots=True)
class Change:
    """One difference. A list or a record has `parts` in place of `before` and `after`."""

    name: str
    kind: Literal["added", "removed", "changed"]
    before: Any = None
    after: Any = None
    parts: list["Change"] = field(default_factory=list)

    @classmethod
    def of(cls, reply: Mapping[str, Any]) -> "Change":
        return _read(cls, {**reply, "parts": [cls.of(part) for part in reply.get("parts", ())]})


@dataclass(frozen=True, slots=True)
class Diff:
    changes: list[Change]

    @property
    def changed_fields(self) -> list[str]:
        return [change.name for change in self.changes]


@dataclass(frozen=True, slots=True)
class Review:
    id: int
    thread_id: str
    kind: Literal["interrupt", "breakpoint"]
    value: Any
    title: str
    node: str
    checkpoint_id: str


@dataclass(frozen=True, slots=True)
class Run:
    """A run on the thread whose `id` is `thread`. One that is `unknown` waits for a person."""

    id: int
    thread: int
    status: RunStatus = "queued"
    error: str | None = None
    result: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Experiment:
    """A replay or a fork. It stands for its own thread in `state`, `history`, `diff` and `fork`."""

    id: int
    name: str
    run: Run


@dataclass(frozen=True, slots=True)
class Progress:
    """Where an experiment stands. Only when its `status` is "done" is its state final.

    Each of `held` has an `id`, a `name` and `arguments`; each of `questions` an `id` and a `value`.
    """

    status: str
    next: list[str]
    error: str | None
    held: list[dict[str, Any]]
    questions: list[dict[str, Any]]


ThreadLike = str | int | Thread | Experiment
CheckpointLike = str | Checkpoint
Edits = Mapping[str, Any]

_NO_ANSWER: Any = object()  # None is an answer like any other
_LONGEST_PAUSE = 1.0


class Client:
    """The dashboard's REST API from Python.

    A thread is given by its LangGraph ID, by timetravel's key, or as an object from here.

    `url` and `token` default to TIMETRAVEL_URL and TIMETRAVEL_TOKEN. `source` is needed only if
    two sources use the same thread IDs. Every refusal raises `ApiError`.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        source: str | None = None,
        timeout: float = 90,
    ) -> None:
        url = url or os.environ.get("TIMETRAVEL_URL", "http://127.0.0.1:8000")
        try:
            endpoint = Dashboard.of(url, token or os.environ.get("TIMETRAVEL_TOKEN", ""), "")
        except PushError as error:
            raise ApiError(str(error)) from None
        self.source, self._api = source, _Api(dataclasses.replace(endpoint, timeout=timeout))

    def thread(self, thread: ThreadLike) -> Thread:
        """The thread as it stands now."""
        if not isinstance(thread, str):
            return _read(Thread, self._api.get(self._route(thread)))
        found = self._api.get("threads", thread_id=thread, source=self.source)["results"]
        if len(found) > 1:
            names = ", ".join(sorted(one["source"] for one in found))
            raise ApiError(f"{thread!r} is in several sources ({names}): give Client a source.")
        if not found:
            raise ApiError(f"No thread has the ID {thread!r}.", 404)
        return _read(Thread, found[0])

    def history(self, thread: ThreadLike) -> list[Checkpoint]:
        """The checkpoints of every branch and subgraph, oldest first."""
        found = self._api.each(f"{self._route(thread)}/checkpoints")
        return [_read(Checkpoint, checkpoint) for checkpoint in found]

    def state(self, thread: ThreadLike, checkpoint: CheckpointLike | None = None) -> State:
        """The state at a checkpoint, by default the live head."""
        return _read(State, self._api.get(f"{self._route(thread)}/state", **_place(checkpoint)))

    def diff(
        self,
        thread: ThreadLike,
        before: CheckpointLike | None = None,
        after: CheckpointLike | Experiment | None = None,
    ) -> Diff:
        """What changed from `before` to `after`, by default the head. With neither: the last step.

        If `after` is an experiment, its result is compared with `before` or else the head.
        """
        base = _place(before)
        query = {"base_id": base.get("checkpoint_id"), "base_ns": base.get("ns")}
        query |= {"experiment": after.id} if isinstance(after, Experiment) else _place(after)
        reply = self._api.get(f"{self._route(thread)}/diff", **query)
        return Diff([Change.of(change) for change in reply["changes"]])

    def replay(
        self, thread: ThreadLike, checkpoint: CheckpointLike, *, name: str = "replay", **more: Any
    ) -> Experiment:
        """Run today's code from a checkpoint, in an experiment. The thread is left as it is."""
        return self.fork(thread, checkpoint, name=name, **more)

    def fork(
        self,
        thread: ThreadLike,
        checkpoint: CheckpointLike,
        edits: Edits | None = None,
        *,
        name: str,
        reason: str = "",
        idempotency_key: str = "",
        **more: Any,
    ) -> Experiment:
        """A replay with fields set to new values. `more` takes the route's other keys."""
        body = {**_place(checkpoint), "edits": dict(edits or {}), "name": name, "reason": reason}
        reply = self._api.post(f"{self._route(thread)}/forks", body | more, idempotency_key)
        run = Run(reply["run"]["id"], reply["thread"]["id"])
        return Experiment(reply["experiment"]["id"], name, run)

    def progress(self, experiment: Experiment) -> Progress:
        """Whether it has finished, or what it waits for."""
        return _read(Progress, self._api.get(f"experiments/{experiment.id:d}"))

    def continue_experiment(
        self,
        experiment: Experiment,
        answer: Any = _NO_ANSWER,
        *,
        calls: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> Run:
        """Go on with an experiment that waits for an answer, or for its blocked calls.

        `calls` gives "run", "recorded" or {"result": VALUE} by the `id` of each.
        """
        body = {"calls": dict(calls or {})} | ({} if answer is _NO_ANSWER else {"answer": answer})
        reply = self._api.post(f"experiments/{experiment.id:d}/continue", body | more)
        return Run(reply["run"]["id"], experiment.run.thread)

    def rollback(
        self,
        thread: ThreadLike,
        checkpoint: CheckpointLike,
        edits: Edits | None = None,
        *,
        reason: str,
        **more: Any,
    ) -> Run | None:
        """Make a copy of the checkpoint the live head. No node runs.

        Here and below, `more` takes `seen`, `confirm_stalled`, `confirm_repeat` and
        `idempotency_key`, and the result is None while a second approval is awaited.
        """
        body = _place(checkpoint) | {"edits": dict(edits or {})}
        return self._operate(thread, "rollback", reason, body | more)

    def retry(self, thread: ThreadLike, *, reason: str, **more: Any) -> Run | None:
        """Run the failed nodes of the live thread again, but not their finished siblings."""
        return self._operate(thread, "retry", reason, more)

    def continue_run(self, thread: ThreadLike, *, reason: str, **more: Any) -> Run | None:
        """Go on with a run that stalled, was stopped or was rolled back. It passes no review."""
        return self._operate(thread, "continue", reason, more)

    def edit(self, thread: ThreadLike, edits: Edits, *, reason: str, **more: Any) -> Run | None:
        """Set fields of the live state. No node runs."""
        return self._operate(thread, "edit", reason, {"edits": dict(edits)} | more)

    def adopt(
        self, thread: ThreadLike, experiment: Experiment, *, reason: str, **more: Any
    ) -> Run | None:
        """Make a finished experiment's state the live head. No node runs."""
        return self._operate(thread, "adopt", reason, {"experiment": experiment.run.thread} | more)

    def reviews(self, thread: ThreadLike | None = None) -> list[Review]:
        """The open reviews, of one thread or of all, oldest first."""
        query = {"source": self.source}
        if thread is not None:
            found = self.thread(thread)
            query = {"source": found.source, "thread_id": found.thread_id}
        return [_read(Review, one) for one in self._api.each("reviews", status="open", **query)]

    def decide(
        self,
        review: Review | int,
        answer: Any = _NO_ANSWER,
        *,
        action: str = "resume",
        edits: Edits | None = None,
        reason: str = "",
        idempotency_key: str = "",
        **more: Any,
    ) -> Run | None:
        """Decide a review. The result is None while a second approval is awaited.

        Given a `Review`, it is refused if the state was edited since that was read.
        """
        body: Json = {"action": action, "edits": dict(edits or {}), "reason": reason}
        if answer is not _NO_ANSWER:
            body["answer"] = answer
        if isinstance(review, Review):
            body["checkpoint_id"], review = review.checkpoint_id, review.id
        run = self._api.post(f"reviews/{review:d}/decision", body | more, idempotency_key)["run"]
        return self.run(run["id"]) if run else None

    def run(self, key: int) -> Run:
        return _read(Run, self._api.get(f"runs/{key:d}"))

    def wait(self, run: Run | Experiment | int | None, timeout: float = 600) -> Run:
        """The run once it has ended, however it ended. Raises `TimeoutError` if it has not."""
        if run is None:
            raise ApiError("There is no run to wait for: it awaits a second approval.")
        if isinstance(run, Experiment):  # it may have been continued since
            key = (self._api.get(f"experiments/{run.id:d}")["run"] or {"id": run.run.id})["id"]
        else:
            key = run.id if isinstance(run, Run) else run
        deadline, pause = time.monotonic() + timeout, 0.05
        while (found := self.run(key)).status in ("queued", "running"):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"Run {key} is still {found.status} after {timeout:g} seconds.")
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        return found

    def _operate(self, thread: ThreadLike, action: str, reason: str, more: Json) -> Run | None:
        key, once = self._key(thread), more.pop("idempotency_key", "")
        body = more | {"action": action, "reason": reason}
        run = self._api.post(f"threads/{key:d}/operate", body, once)["run"]
        return Run(run["id"], key) if run else None

    def _key(self, thread: ThreadLike) -> int:
        if isinstance(thread, Experiment):
            return thread.run.thread
        if isinstance(thread, str):
            return self.thread(thread).id
        return thread.id if isinstance(thread, Thread) else thread

    def _route(self, thread: ThreadLike) -> str:
        return f"threads/{self._key(thread):d}"


def _place(checkpoint: CheckpointLike | None) -> Json:
    if isinstance(checkpoint, Checkpoint):
        return {"checkpoint_id": checkpoint.id, "ns": checkpoint.ns}
    return {} if checkpoint is None else {"checkpoint_id": checkpoint}


def _read(kind: type[T], reply: Mapping[str, Any]) -> T:
    """Build a result from a reply. A newer server may send more fields, which are left out."""
    names = {found.name for found in dataclasses.fields(kind)}  # type: ignore[arg-type]
    known = {name: value for name, value in reply.items() if name in names}
    if isinstance(known.get("time"), str):
        # Python 3.10 does not read a "Z".
        known["time"] = dt.datetime.fromisoformat(known["time"].replace("Z", "+00:00"))
    return kind(**known)


class _Api:
    """Calls to the REST API, whose refusals raise `ApiError`."""

    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard = dashboard

    def get(self, route: str, **query: Any) -> Json:
        given = {name: value for name, value in query.items() if value is not None}
        return self._call(f"{route}/?{urlencode(given)}", None)

    def each(self, route: str, **query: Any) -> Iterator[Json]:
        """The results of all pages. Only the cursor of `next` is used, so the token stays here."""
        while True:
            page = self.get(route, limit=1000, **query)
            yield from page["results"]
            if not page["next"]:
                return
            query["cursor"] = parse_qs(urlsplit(page["next"]).query)["cursor"][0]

    def post(self, route: str, body: Mapping[str, Any], idempotency_key: str = "") -> Json:
        try:
            data = json.dumps(body, default=_as_text, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise ApiError(f"Nothing was sent: {error}.") from None
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else {}
        return self._call(f"{route}/", data, **headers)

    def _call(self, path: str, data: bytes | None, **headers: str) -> Json:
        url = self._dashboard.url
        try:
            status, found = self._dashboard.exchange(path, data, **headers)
        except Unreachable as error:
            doubt = " The request may still have been carried out." if data else ""
            raise ApiError(f"{url} did not answer: {error}.{doubt}") from None
        if status < 300 and found:
            return found
        if isinstance(found.get("detail"), str):
            raise ApiError(found["detail"], status, found.get("field", ""))
        raise ApiError(f"{url} answers ({status}), but not as a timetravel dashboard.", status)


def _as_text(value: Any) -> str:
    """The form in which the API shows these types, and reads them back."""
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")
