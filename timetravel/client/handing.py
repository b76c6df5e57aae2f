"""The dashboard's side of one handed-over decision: asking for it, taking it, and reporting."""

import json
import logging
import threading
import time
import uuid
from contextlib import suppress
from typing import Any, NoReturn

from langgraph.runtime import RunControl

from timetravel.errors import TimetravelError
from timetravel.formats.claims import Claimant, token_of
from timetravel.formats.wire import Record

from .transport import Endpoint, PushError

log = logging.getLogger("timetravel.client")
_PAUSES = (0.2, 1)
_LONGEST_SILENCE = 2  # which is also how late a cancellation can be noticed


class NotApplied(TimetravelError):
    """This call wrote nothing and ran no node.

    `state` is `gone` if the decision was taken elsewhere or withdrawn, `refused` if it failed a
    check and went back to its reviewer, and `later` if it still waits.
    """

    def __init__(self, message: str, state: str) -> None:
        super().__init__(message)
        self.state = state


class Hold:
    """Its calls block. Each Hold has a claim of its own, so two in one process also exclude."""

    def __init__(self, endpoint: Endpoint, run: int) -> None:
        self._endpoint, self._run, self._claim = endpoint, int(run), uuid.uuid4().hex
        self._over = threading.Event()
        self.control = RunControl()
        self.claimant = Claimant(token_of(self._claim), f"the application, for run {self._run}")

    def _post(self, verb: str, body: Record, expect: str) -> Record:
        """Each of these requests is harmless to repeat."""
        route, text = f"feed/runs/{self._run}/{verb}", json.dumps(body)
        for pause in _PAUSES:
            try:
                return self._endpoint.post(route, text, expect={expect})
            except PushError as error:
                if 0 < error.status < 500:
                    raise
            time.sleep(pause)
        return self._endpoint.post(route, text, expect={expect})

    def _ask(self, verb: str, body: Record, wanted: str) -> Record:
        reply = self._post(verb, body, "state")
        if reply["state"] != wanted:
            raise NotApplied(reply["detail"], reply["state"])
        return reply

    def job(self) -> Record:
        job: Record = self._ask("offer", {}, "ready")["job"]
        return job

    def refuse(self, error: TimetravelError) -> NoReturn:
        body = {"error": str(error), "field": getattr(error, "field", "")}
        self._ask("refuse", body, "refused")
        raise NotApplied(str(error), "refused")

    def take(self) -> None:
        try:
            reply = self._ask("take", {"claim": self._claim}, "yours")
        except PushError:
            # It may be ours, with only the reply lost. Saying so spares a person the doubt.
            with suppress(PushError):
                error = "The application lost the dashboard's reply, and ran nothing."
                body = {"claim": self._claim, "status": "refused", "error": error}
                self._post("report", body, "status")
            raise
        pause = min(reply["report_within"] / 4, _LONGEST_SILENCE)
        threading.Thread(target=self._beat, args=[pause], daemon=True).start()

    def _beat(self, pause: float) -> None:
        """An outage does not stop the run: its effects are under way, and must be saved."""
        while not self._over.wait(pause):
            with suppress(PushError):
                if self._post("report", {"claim": self._claim}, "stop")["stop"]:
                    self.control.request_drain()

    def let_go(self) -> None:
        self._over.set()

    def report(self, **outcome: Any) -> None:
        try:
            self._post("report", {"claim": self._claim, **outcome}, "status")
        except PushError as error:
            log.warning("Run %s was not reported, so sync alone must show it: %s", self._run, error)
