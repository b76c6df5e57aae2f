"""Taking and releasing a live run's claim in the store. `formats.claims` describes the rows."""

from contextlib import suppress

from timetravel.errors import Conflict
from timetravel.formats.claims import claim_id, has_ended, latest_claim, release_id, stored_claim
from timetravel.formats.rows import Key

from .changes import address
from .gating import GatedSaver
from .rehearsing import Plan


class StoreClaim:
    """The next claim after those that were reviewed, so any that came since is in its way."""

    def __init__(self, saver: GatedSaver, plan: Plan) -> None:
        job = plan.paused.job
        self._saver, self._thread_id, self._head = saver, job.thread_id, job.heads[""]
        self._number = stored_claim(plan.paused.history, Key("", self._head)).number + 1
        self._taken = False

    async def require_free(self) -> None:
        """Raises Conflict if somebody else has this claim."""
        saved = await self._saver.aget_tuple(address(self._thread_id, "", self._head))
        if saved is None:
            return  # the check of the thread's heads says what is wrong
        found = latest_claim(self._head, saved.metadata, saved.pending_writes or ())
        if found.number == self._number and found.token == self._saver.claimant.token:
            self._taken = True
        elif found.number >= self._number:
            raise Conflict(f"This step was taken first by {found.by}, so nothing ran from here.")

    async def take(self) -> None:
        await self._write(self._head, claim_id(self._head, self._number))
        await self.require_free()
        if not self._taken:
            raise Conflict("The store did not keep this run's claim on the step, so nothing ran.")

    async def release(self, error: BaseException | None) -> None:
        """At the head that the run leaves. It stays open if the store may lack some of what ran."""
        if not self._taken or self._saver.watch.lost_a_save or not has_ended(error):
            return
        made = self._saver.last_step
        head, number = (made, 0) if made else (self._head, self._number)
        with suppress(Exception):  # left open, it only makes the next party ask a person
            await self._write(head, release_id(head, number))

    async def _write(self, checkpoint_id: str, task_id: str) -> None:
        await self._saver.put_claim(address(self._thread_id, "", checkpoint_id), task_id)
