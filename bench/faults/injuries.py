"""The faults. Each returns once it has struck and its cause is gone, and fails if it never did."""

import random
import signal
import time
from collections.abc import Callable, Iterable
from functools import partial

from .archives import SecondArchive
from .backlog import make_backlog
from .cluster import WORKERS, Cluster
from .load import Load
from .proxy import Proxy, Trap
from .servers import Broken, has_small_disks, wait_for

COMMITTED = b"COMMIT\0"
# A part of the statement that marks each of a decision's transactions.
STEPS = {
    "decision": b'INSERT INTO "timetravel_decision"',
    "claim": b"SET \"status\" = 'running'",
    "start": b'SET "started_at" = ',
    "end": b'"finished_at" = ',
}
AUDIT_HEAD = b'UPDATE "timetravel_audithead"'
READERS = "SELECT split_part(holder, '/', 1) FROM timetravel_lease WHERE name LIKE 'share:%'"
READ = """
SELECT (SELECT sum(checkpoint_count) FROM timetravel_thread WHERE source_id = s.id)
FROM timetravel_source s WHERE name = %s AND synced_at IS NOT NULL
"""


class Injuries:
    def __init__(self, cluster: Cluster, load: Load, chance: random.Random) -> None:
        self.cluster, self.load, self.chance = cluster, load, chance
        self._backlogs = 0
        self._second = SecondArchive(cluster, load)

    def all(self) -> dict[str, Callable[[], None]]:
        faults: dict[str, Callable[[], None]] = {
            "SIGKILL a worker": self.kill_worker,
            "SIGKILL the web process": self.kill_web,
            "freeze a worker as its run starts": partial(self.freeze, STEPS["start"], COMMITTED),
            "freeze a worker that locks the audit trail": partial(
                self.freeze, AUDIT_HEAD, b"UPDATE 1"
            ),
            "SIGKILL a worker in a large first read": self.kill_reader,
            "wipe the broker": self.wipe_broker,
            "hang the broker": self.hang_broker,
            "lose the store's reply to a write": self.lose_write,
            "decide in a second archive too": self._second.race,
            "restore an archive that died in a payment": self._second.restore,
        }
        for step in STEPS:
            faults[f"lose the reply to the commit of a run's {step}"] = partial(self.lose, step)
        for name in ("archive", "store"):
            faults[f"restart the {name}"] = partial(self.restart, name)
            if has_small_disks():
                faults[f"fill the {name}'s disk"] = partial(self.fill, name)
        return faults

    def progress(self, decisions: int = 1) -> None:
        wanted = self.load.decided + decisions
        wait_for(lambda: self.load.decided >= wanted, "decisions to go on")

    def _spring(self, trap: Trap, proxies: Iterable[Proxy]) -> None:
        for proxy in (proxies := list(proxies)):
            proxy.trap = trap
        wait_for(lambda: trap.sprung and self.load.decided >= 0, f"{trap.request!r} to be sent")
        for proxy in proxies:
            proxy.trap = None

    def kill_worker(self) -> None:
        self.cluster.wait_ready(*WORKERS)
        time.sleep(self.chance.uniform(0, 0.3))
        self.cluster.stop(name := self.chance.choice(WORKERS))
        self.cluster.start(name)
        self.cluster.wait_ready(name)

    def kill_web(self) -> None:
        time.sleep(self.chance.uniform(0, 0.3))
        self.cluster.stop("web")
        self.cluster.start("web")
        self.cluster.wait_ready("web")

    def kill_reader(self) -> None:
        """A second store is attached, and the kill comes once both workers are reading it."""
        cluster, self._backlogs = self.cluster, self._backlogs + 1
        checkpoints = make_backlog(cluster.store, name := f"backlog_{self._backlogs}")
        cluster.stop("web", signal.SIGTERM)
        cluster.start("web", cluster.environment()["BANK_URL"].replace("/postgres?", f"/{name}?"))
        cluster.wait_ready("web")
        wait_for(lambda: len(set(cluster.archive.query(READERS))) == 2, "both workers to read")
        self.kill_worker()
        (read,) = wait_for(lambda: cluster.archive.query(READ, name), "the read to end", 600)[0]
        if read != checkpoints:
            raise Broken(f"The archive has {read} of the {checkpoints} checkpoints of {name}.")

    def freeze(self, request: bytes, reply: bytes) -> None:
        """It thaws only once it has lost its leases and runs, and the other has carried on."""
        cluster, frozen = self.cluster, []

        def stop(name: str) -> None:
            frozen.append(cluster.processes[name])
            frozen[0].send_signal(signal.SIGSTOP)

        self._spring(Trap(request, reply, stop), (cluster.to_archive[name] for name in WORKERS))
        try:
            held = "SELECT FROM timetravel_run WHERE status = 'running' AND id = ANY(%s)"
            running = cluster.archive.query(
                "SELECT id FROM timetravel_run WHERE status = 'running'"
            )
            time.sleep(cluster.lease)
            keys = [key for (key,) in running]
            wait_for(lambda: not cluster.archive.query(held, keys), "its runs to be taken away")
            self.progress(2)
        finally:
            frozen[0].send_signal(signal.SIGCONT)

    def wipe_broker(self) -> None:
        self.cluster.redis.client.flushall()
        self.cluster.redis.close()
        self.progress(3)
        self.cluster.redis.start()

    def hang_broker(self) -> None:
        self.cluster.redis.process.send_signal(signal.SIGSTOP)
        try:
            self.progress(6)
        finally:
            self.cluster.redis.process.send_signal(signal.SIGCONT)

    def lose(self, step: str) -> None:
        self._spring(Trap(STEPS[step], COMMITTED), self.cluster.to_archive.values())

    def lose_write(self) -> None:
        self._spring(Trap(b"INSERT INTO checkpoint", b"INSERT 0 "), [self.cluster.to_store])

    def restart(self, name: str) -> None:
        time.sleep(self.chance.uniform(0, 0.3))
        getattr(self.cluster, name).restart(crash=self.chance.random() < 0.5)

    def fill(self, name: str) -> None:
        server = getattr(self.cluster, name)
        wanted = server.complaints_of_space() + 5
        with server.full_disk() as fill:
            wait_for(lambda: fill() or server.complaints_of_space() >= wanted, "writes to fail")
