"""Reading one thread through a server's API, beside what the archive has of it.

A server renders a checkpoint anew each time, with the graph's code of the day. So what was final
when it was first read stays as it was archived. Only a head, and a task that had not finished, are
taken afresh.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

from django.db.models import Max

from timetravel.archive.changes import slot_of
from timetravel.archive.history import ArchivedHistory
from timetravel.formats import channels
from timetravel.formats.outline import Contents
from timetravel.formats.rows import CheckpointRow, Row, WriteRow
from timetravel.formats.tasks import Task, task_ns
from timetravel.sources.backends.base import Damaged, Diverged

from .connection import Connection, ServerError
from .rows import Json, Runs, Snapshot, subgraph_of

# A change is mostly a few steps, and each entry of a page holds a whole state.
FIRST_PAGE, PAGE = 10, 100
_RUNS = 200

# Makes a request, given the SDK's method and its arguments.
Ask = Callable[..., Any]


class ThreadReading:
    """One reading of a thread: all of it, or else from its newest checkpoint to the archive's.

    `thread` is the server's record of it, which must be fetched first: its status is then no newer
    than its history, and a change between the two moves its `updated_at` again.
    """

    def __init__(
        self,
        connection: Connection,
        ask: Ask,
        thread: Json,
        archived: ArchivedHistory | None,
        *,
        whole: bool,
    ) -> None:
        self._connection, self._ask, self._archived = connection, ask, archived
        self._thread_id, self._status = str(thread["thread_id"]), thread.get("status")
        self._metadata = {k: v for k, v in (thread.get("metadata") or {}).items() if v != ""}
        self._whole = whole or archived is None
        self._read: set[str] = set()
        # By checkpoint ID: the metadata of the checkpoint that its tasks led to.
        self._results: dict[str | None, Json] = {}

    def rows(self) -> Iterator[Row]:
        """Newest first. Raises Diverged if the archive has rows that the server has no more."""
        yield from self._level("", partial=False)
        if not self._read and self._heads and self._connection.info.is_aegra:
            raise Damaged("The server gives no history for it, as for a graph that it has lost.")
        if not self._read and self._heads and not self._whole:
            raise Diverged
        # The graph's code may have changed, so that no task leads to a subgraph any more.
        for ns in sorted(self._heads) if self._whole and self._read else ():
            yield from self._level(ns, partial=True)

    @cached_property
    def _heads(self) -> dict[str, str]:
        """The ID of the newest archived checkpoint of each namespace."""
        if self._archived is None:
            return {}
        kept = self._archived.thread.checkpoint_set.filter(gone=False)
        return dict(kept.values_list("ns").annotate(head=Max("checkpoint_id")).order_by())

    @cached_property
    def _runs(self) -> Runs:
        if self._connection.info.is_aegra:
            return Runs([])
        try:
            return Runs(self._ask(self._connection.client.runs.list, self._thread_id, limit=_RUNS))
        except ServerError as error:
            if error.status != 403:
                raise
            return Runs([])

    def _pages(self, ns: str, partial: bool) -> Iterator[list[Snapshot]]:
        before, limit = "", PAGE if self._whole else FIRST_PAGE
        while entries := self._ask(
            self._connection.client.threads.get_history,
            self._thread_id,
            limit=limit,
            # The one shape that both servers take.
            before={"configurable": {"checkpoint_id": before}} if before else None,
            checkpoint={"checkpoint_ns": ns},
        ):
            page = [Snapshot(self._thread_id, entry, partial) for entry in entries]
            if before and page[-1].key.checkpoint_id >= before:
                raise Damaged("The server gives the same page of its history again and again.")
            yield page
            # Aegra leaves out what it cannot render, so a short page need not be the last.
            if len(page) < limit and not page[-1].parent_id:
                return
            before, limit = page[-1].key.checkpoint_id, PAGE

    def _level(self, ns: str, *, partial: bool) -> Iterator[Row]:
        """The rows of one namespace, and of those that its tasks called."""
        if ns in self._read:
            return
        head, newest, missing = None, "", set[str]()
        for page in self._pages(ns, partial):
            if head is None:
                head = page[0]
                if head.key.ns in self._read:  # with `checkpointer=True`, every call has the same
                    return
                self._read.add(head.key.ns)
                missing = {newest := self._heads.get(head.key.ns, "")}
            for snapshot in page:
                missing.discard(snapshot.key.checkpoint_id)
                archived = self._archived.row(snapshot.key) if self._archived else None
                if snapshot.parent_id and snapshot.key.checkpoint_id > newest:
                    missing.add(snapshot.parent_id)
                yield from self._checkpoint(snapshot, archived, is_head=snapshot is head)
            if not (self._whole or missing):
                return
        if newest and newest in missing and not self._whole:
            raise Diverged

    def _checkpoint(
        self, snapshot: Snapshot, archived: CheckpointRow | None, *, is_head: bool
    ) -> Iterator[Row]:
        if snapshot.metadata.get("source") == "loop":
            self._results[snapshot.parent_id] = snapshot.metadata
        tasks = self._archived.tasks(snapshot.key) if self._archived and archived else []
        known = {task.id: task for task in tasks}
        row = self._row(snapshot, archived, tasks, is_head)
        listed, writes = snapshot.tasks, list[WriteRow]()
        if archived and row.body == archived.body:
            listed = [task for task in listed if task["id"] in known]
            for key in known.keys() - {task["id"] for task in listed}:
                writes += known[key].writes
            waited = any(task.scheduled and not task.finished for task in tasks)
            if waited and not is_head and channels.NULL_TASK not in known:
                writes += snapshot.edits_since(archived)
        for task in listed:
            writes += self._writes(snapshot, task, known.get(task["id"]), is_head)
        held = {slot_of(write) for task in tasks for write in task.writes}
        if not (self._whole or held <= set(map(slot_of, writes))):
            raise Diverged
        yield row
        yield from writes
        for task in listed:
            if self._whole or task["id"] not in known or not known[task["id"]].finished:
                yield from self._subgraphs(snapshot, task)

    def _row(
        self, snapshot: Snapshot, archived: CheckpointRow | None, tasks: list[Task], is_head: bool
    ) -> CheckpointRow:
        is_root = is_head and not snapshot.key.ns
        if archived and not is_head and not _lacks_input(archived):
            return archived
        stopped = is_root and self._status == "interrupted" and _untouched(snapshot)
        breakpoints = self._runs.breakpoints() if stopped else {}
        fresh = snapshot.row(self._metadata if is_root else {}, breakpoints)
        if archived is None or _lacks_input(archived):
            return fresh
        if self._status == "busy":
            return archived
        # A run that goes on from here starts with the values that the server has now.
        return fresh if tasks or snapshot.tasks else replace(archived, metadata=fresh.metadata)

    def _writes(
        self, snapshot: Snapshot, task: Json, before: Task | None, is_head: bool
    ) -> Sequence[WriteRow]:
        finished = task.get("result") is not None
        if before and before.finished and (finished or not is_head):
            return before.writes
        # With both a question and an error, only the thread's status tells which came last.
        asks_again = is_head and self._status == "interrupted"
        asked = snapshot.question_ids(task, before)
        if not finished and (asks_again or not task.get("error")):
            asked = asked[:-1]
            if "" in asked:  # their IDs are not its own, and so do not show that it went on
                task = task | {"error": None}
        result = self._results.get(snapshot.key.checkpoint_id, {})
        ended_by = result.get("run_id", "") if finished and len(snapshot.tasks) == 1 else ""
        answers = [self._runs.answer(earlier) for earlier in asked[:-1]]
        answers += [self._runs.answer(last, ended_by) for last in asked[-1:]]
        return snapshot.writes(task, answers)

    def _subgraphs(self, snapshot: Snapshot, task: Json) -> Iterator[Row]:
        """The rows of the graphs that a task called. No route lists those that a tool calls."""
        known = subgraph_of(task)
        if not (known or _may_hide_a_graph(task)):
            return
        first = known or task_ns(snapshot.key.ns, f"{task['name']}:{task['id']}")
        for number in count():
            levels, ns = len(self._read), f"{first}|{number}" if number else first
            yield from self._level(ns, partial=snapshot.partial or not known)
            if len(self._read) == levels:
                return


def _lacks_input(row: CheckpointRow) -> bool:
    """Whether it was read so early that the run's first task had not written yet."""
    contents = Contents(row)
    return channels.START in contents.names and contents.value(channels.START) is None


def _untouched(snapshot: Snapshot) -> bool:
    parts = [task.get(part) for task in snapshot.tasks for part in ("interrupts", "error")]
    return bool(snapshot.tasks) and not any(parts)


def _may_hide_a_graph(task: Json) -> bool:
    """Whether it is worth a request to look: the task runs tools, or did not simply return."""
    if task["name"] == channels.START:
        return False
    if "tool" in task["name"].lower().rpartition(".")[2] or task.get("interrupts"):
        return True
    result = task.get("result")
    written = result.values() if isinstance(result, dict) else ()
    items = (item for value in written for item in (value if isinstance(value, list) else [value]))
    return bool(task.get("error")) or any(
        isinstance(i, dict) and "tool_call_id" in i for i in items
    )
