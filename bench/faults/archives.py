"""A second archive of the cluster's store, as when somebody runs `serve` from another folder."""

import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from .cluster import SECOND, Cluster
from .load import Case, Load
from .servers import Broken, wait_for

RACES = 4


class SecondArchive:
    """Its payments join the load's cases, so the ledger is checked for them too."""

    def __init__(self, cluster: Cluster, load: Load) -> None:
        self.cluster, self.load = cluster, load
        self.home = cluster.folder / SECOND

    def race(self) -> None:
        """Both archives are told to pay at the same moment."""
        self._start()
        for _ in range(RACES):
            case = self._payment(seconds=0.3)
            reviews = {server: self._review(server, case) for server in ("web", SECOND)}
            with ThreadPoolExecutor() as pool:
                ends = list(pool.map(self._decide, reviews, reviews.values(), [case] * 2))
            if ends.count("succeeded") != 1:
                raise Broken(f"In two archives, {case.thread_id} ended as {ends}.")
            case.ending = "succeeded"
        self.cluster.stop(SECOND)

    def restore(self) -> None:
        """It dies inside a payment, and comes back from a backup that knows nothing of that."""
        self._start()
        case, backup = self._payment(seconds=3), self.home.with_name("backup")
        review = self._review(SECOND, case)
        shutil.copytree(self.home, backup, ignore=shutil.ignore_patterns("timetravel.sqlite3*"))
        with closing(sqlite3.connect(self.home / "timetravel.sqlite3")) as archive:
            archive.execute("VACUUM INTO ?", [str(backup / "timetravel.sqlite3")])
        self._ask(SECOND, f"reviews/{review}/decision/", case.body)
        wait_for(lambda: case.thread_id in dict(self.cluster.payments()), "the payment")
        self.cluster.stop(SECOND)
        shutil.rmtree(self.home)
        backup.rename(self.home)
        self._start()
        ends = [self._decide(at, self._review(at, case), case) for at in ("web", SECOND)]
        if not set(ends) <= {"not accepted", "refused"}:
            raise Broken(f"After a restore, {case.thread_id} was decided again: {ends}.")
        case.ending = "paid, then lost with its archive"
        self.cluster.stop(SECOND)

    def _start(self) -> None:
        if not self.home.exists():
            self.cluster.make_token(SECOND)
        self.cluster.start(SECOND)
        self.cluster.wait_ready(SECOND)

    def _payment(self, seconds: float) -> Case:
        return wait_for(lambda: self.load.open_case(seconds, paying=True), "a new payment")

    def _ask(self, server: str, path: str, body: Any = None) -> tuple[int, Any]:
        status, reply = self.cluster.api(path, body, server=server)
        if not 0 < status < 500:
            raise Broken(f"{server} answered {path} with {status}.")
        return status, reply

    def _review(self, server: str, case: Case) -> int:
        path = f"reviews/?thread_id={case.thread_id}&status=open"
        found = wait_for(lambda: self._ask(server, path)[1]["results"], f"a review at {server}")
        return int(found[0]["id"])

    def _decide(self, server: str, review: int, case: Case) -> str:
        status, reply = self._ask(server, f"reviews/{review}/decision/", case.body)
        if status != 202:
            return "not accepted"
        if server == "web":
            case.runs.append(reply["run"]["id"])

        def ended() -> str:
            status = self._ask(server, f"runs/{reply['run']['id']}/")[1]["status"]
            return "" if status in ("queued", "running") else str(status)

        time.sleep(0.2)
        return wait_for(ended, f"a run at {server} to end")
