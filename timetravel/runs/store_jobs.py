"""Jobs on a store that need its own saver but no graph: checking it, and trimming it."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from timetravel import conf
from timetravel.errors import Conflict, SourceError
from timetravel.runner.protocol.messages import Denial, JobRequest, StoreAccess

from .process import ChildDied, RunnerProcess
from .supervisor import JobFailed, JobKilled, Supervisor


class Trimmer:
    """Removes threads' rows from one store, in a runner process that has the store open."""

    def __init__(self, host: RunnerProcess, store: StoreAccess) -> None:
        self._host, self._store = host, store

    def remove(self, thread_id: str, *, whole: bool, confirm: Callable[[], object]) -> None:
        """Delete the thread, or keep only its latest checkpoint. If `confirm` raises, do neither.

        `confirm` is called at a moment when another connection sees every row that is to go.
        After a `Conflict` the store is unchanged. After a `SourceError` it may not be.
        """
        _StoreJob(confirm).do(self._host, JobRequest("trim", None, (thread_id, whole), self._store))


@contextmanager
def open_trimmer(address: str, schema: str = "") -> Iterator[Trimmer]:
    """Start a process and open the store in it, which is too slow to do under a lock."""
    store = StoreAccess(address, schema)
    with closing(RunnerProcess()) as host:
        _StoreJob().do(host, JobRequest("open_store", store=store))
        try:
            yield Trimmer(host, store)
        finally:
            # Only a clean close has SQLite write its log over the deleted rows.
            with suppress(SourceError):
                _StoreJob().do(host, JobRequest("close_store"))


def require_writable(address: str, schema: str = "", python: str = "") -> None:
    """Raises SourceError if a run in this interpreter could not write to the store.

    Nothing is written.
    """
    with closing(RunnerProcess()) as host:
        job = _StoreJob(python=python)
        job.do(host, JobRequest("open_store", store=StoreAccess(address, schema)))
        job.do(host, JobRequest("close_store"))


class _StoreJob(Supervisor):
    """Permits the job's write if `confirm` returns, and otherwise has the job roll back."""

    def __init__(self, confirm: Callable[[], object] | None = None, python: str = "") -> None:
        super().__init__(conf.current().load_timeout)
        self._confirm, self._python = confirm, python
        self._objection: Exception | None = None

    def do(self, host: RunnerProcess, job: JobRequest) -> None:
        try:
            self.follow(host.child(self._python), job)
        except (JobFailed, JobKilled, ChildDied) as error:
            if self._objection:
                raise self._objection from None
            if isinstance(error, JobFailed) and error.kind == Conflict.__name__:
                raise Conflict(str(error)) from None
            raise SourceError(str(error)) from None

    def too_late(self) -> str:
        return f"The store did not answer within {self.limit:g} seconds."

    def on_write(self) -> bool:
        if self._confirm is None:
            return False
        try:
            self._confirm()
        except Exception as error:
            self._objection = error
            self.restart_clock(self.limit)
            self.child.send(Denial())
            return False
        self.restart_clock(math.inf)  # deleting a long thread takes its time
        return True
