"""The live saver as a run sees it: it asks before each write, and remembers what was written."""

import asyncio
import copy
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from typing_extensions import Self

from timetravel.errors import Conflict
from timetravel.formats.channels import CLAIM, CLAIM_TAG, CONTROL_WRITES, ERROR, INTERRUPT, RESUME
from timetravel.formats.rows import Key
from timetravel.runner.checkpoints import Saver, Writes, address
from timetravel.runner.compat import DeltaChannelHistory
from timetravel.runner.event_loops import in_loop
from timetravel.runner.protocol.jobs import Gate

T = TypeVar("T")
Histories = Mapping[str, DeltaChannelHistory]


class WrappingSaver(BaseCheckpointSaver[Any]):
    """A saver that stands in front of another, and passes on its serializer and versions."""

    def __init__(self, inner: BaseCheckpointSaver[Any]) -> None:
        super().__init__(serde=inner.serde)
        self._inner = inner

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        clone = copy.copy(self)
        clone._inner = self._inner.with_allowlist(extra_allowlist)
        clone.serde = clone._inner.serde
        return clone

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._inner.get_next_version(current, channel)


class GatedSaver(WrappingSaver):
    """A live store behind a Gate. Any thread or loop may call it; `inner` belongs to `loop`."""

    def __init__(self, inner: Saver, gate: Gate, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(inner)
        self._gate, self._loop = gate, loop
        # One write at a time, so that each follows its own permit and none overtakes another.
        self._turn = asyncio.Lock()
        # The head that the next read of each namespace must find. It closes the gap between the
        # last check and LangGraph's own read, in which the application could move the thread.
        self.expected: dict[str, str] = {}
        self.parents: dict[Key, str] = {}  # of each checkpoint written
        self.written: dict[tuple[Key, str], set[str]] = {}  # channels, by checkpoint and task
        self.answers: dict[tuple[Key, str], int] = {}  # how many each task has consumed
        self.claimant = gate.claimant
        self.watch = _Watch()

    @property
    def last_step(self) -> str:
        """The ID of the newest checkpoint saved for the root graph, if there is one."""
        return next((key.checkpoint_id for key in reversed(self.parents) if not key.ns), "")

    def begin_run(self, heads: dict[str, str], answered: str) -> None:
        """Start to watch LangGraph's run, once the edits are written."""
        self.written.clear()
        self.expected.update(heads)
        self.watch.resumed.update(Key(*head) for head in heads.items())
        self.watch.answered = answered

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await in_loop(self._loop, self._inner.aget_tuple(config))
        ns, pinned = _key(config)
        expected = None if pinned else self.expected.pop(ns, None)
        if expected and not (
            saved and saved.checkpoint["id"] == expected and self.watch.still_waits(ns, saved)
        ):
            raise Conflict("The application moved the thread just as the run began.")
        return saved

    async def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        for saved in await in_loop(self._loop, self._listed(config, options)):
            yield saved

    async def _listed(
        self, config: RunnableConfig | None, options: dict[str, Any]
    ) -> Sequence[CheckpointTuple]:
        return [saved async for saved in self._inner.alist(config, **options)]

    async def aget_delta_channel_history(self, **options: Any) -> Histories:
        return await in_loop(self._loop, self._inner.aget_delta_channel_history(**options))

    async def _permitted(self, write: Callable[[], Awaitable[T]]) -> T:
        async with self._turn:
            try:
                await self._gate.permit_write()
                return await write()
            except BaseException as error:
                self.watch.lost_a_save |= not isinstance(error, _ResumedTwice)
                raise

    async def _require_alone(self, config: RunnableConfig, task_id: str = "") -> None:
        """Stop a run whose first step was also run elsewhere, before it repeats the later ones.

        A party that takes no claim shows only once it has saved the step's result.
        """
        watch, key = self.watch, _key(config)
        if key in watch.resumed and task_id in ("", watch.answered) and not watch.twice:
            head = await self._inner.aget_tuple(
                address(config["configurable"]["thread_id"], key.ns)
            )
            stored = head.pending_writes or () if head else ()
            results = {name for by, name, _ in stored if by == task_id} - CONTROL_WRITES
            moved = head is not None and head.checkpoint["id"] != key.checkpoint_id
            watch.twice = moved or not results <= self.written.get((key, task_id), set())
        if watch.twice:
            raise _ResumedTwice(
                "The application ran this step too, and ended it first. This run stopped after "
                "the step, and the thread has the application's result."
            )

    async def put_claim(self, config: RunnableConfig, task_id: str) -> None:
        write = partial(self._inner.aput_writes, config, [(CLAIM, self.claimant.row())], task_id)
        await in_loop(self._loop, self._permitted(write))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        parent = _key(config)
        claimed = cast(CheckpointMetadata, {**metadata, CLAIM_TAG: self.claimant.token})

        async def write() -> RunnableConfig:
            await self._require_alone(config)
            saved = await self._inner.aput(config, checkpoint, claimed, new_versions)
            self.parents[Key(parent.ns, checkpoint["id"])] = parent.checkpoint_id
            self.watch.resumed.discard(parent)
            return saved

        saved = await in_loop(self._loop, self._permitted(write))
        if not parent.ns and metadata.get("source") == "loop":
            self.watch.between_steps()
        return saved

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        asks_on = {INTERRUPT, RESUME} == {channel for channel, _ in writes}
        if asks_on and task_id in self.watch.outdated_errors:
            writes = [*writes, (ERROR, None)]

        async def write() -> None:
            await self._require_alone(config, task_id)
            await self._inner.aput_writes(config, writes, task_id, task_path)
            for channel, value in writes:
                self.written.setdefault((_key(config), task_id), set()).add(channel)
                if channel == RESUME and isinstance(value, list):
                    self.answers[_key(config), task_id] = len(value)

        await in_loop(self._loop, self._permitted(write))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._wait(self.aget_tuple(config))

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return iter(self._wait(self._listed(config, options)))

    def get_delta_channel_history(self, **options: Any) -> Histories:
        return self._wait(self.aget_delta_channel_history(**options))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._wait(self.aput(config, checkpoint, metadata, new_versions))

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        self._wait(self.aput_writes(config, writes, task_id, task_path))

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        if asyncio._get_running_loop() is self._loop:
            call.close()
            raise RuntimeError("An async node must call its subgraph with ainvoke, not invoke.")
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()


class _ResumedTwice(Conflict):
    """Somebody else has carried out the step that this run resumed."""


@dataclass(slots=True)
class _Watch:
    """What a run looks out for as it saves. LangGraph copies a saver, and the copies share this."""

    resumed: set[Key] = field(default_factory=set)  # the heads that the run started from
    answered: str = ""  # the ID of the task that was given the answer
    between_steps: Callable[[], None] = lambda: None  # called after each step of the root graph
    # Whether a namespace's head, as LangGraph reads it, still has the question that is answered.
    still_waits: Callable[[str, CheckpointTuple], bool] = lambda ns, saved: True
    # The tasks whose stored error is cleared if they ask on, or it would seem to be their answer's.
    outdated_errors: set[str] = field(default_factory=set)
    twice: bool = False
    lost_a_save: bool = False


def _key(config: RunnableConfig) -> Key:
    values = config["configurable"]
    return Key(values.get("checkpoint_ns", ""), values.get("checkpoint_id") or "")
