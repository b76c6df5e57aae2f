"""Taking turns between processes, by leases in the archive."""

import datetime as dt
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error
from django.db.models import Q, QuerySet
from django.db.models.functions import Now

from timetravel import conf
from timetravel.models import Lease


def standing() -> QuerySet[Lease]:
    return Lease.objects.filter(until__gt=Now())


class LeaseLock:
    """One party's try at a lease. Leases only spare double work: no safety rests on them."""

    def __init__(self, name: str, party: str = "") -> None:
        self.name, self.holder = name, f"{party}/{uuid.uuid4().hex[:12]}"
        self._renew_at = 0.0

    def keep(self, details: dict[str, Any] | None = None) -> bool:
        """Take the lease if it is free, and renew it if that is due or `details` are given."""
        now, period = time.monotonic(), conf.current().lease
        if now < self._renew_at and details is None:
            return True
        values: dict[str, Any] = {"until": Now() + dt.timedelta(seconds=period)}
        values |= {} if details is None else {"details": details}
        row = Lease.objects.filter(name=self.name)
        if not row.filter(holder=self.holder).update(**values):
            if standing().filter(name=self.name).exists():
                return False
            values |= {"holder": self.holder, "since": Now()}
            Lease.objects.bulk_create([Lease(name=self.name, **values)], ignore_conflicts=True)
            if not row.filter(Q(until__lte=Now()) | Q(holder=self.holder)).update(**values):
                return False
        self._renew_at = now + period / 4
        return True

    def release(self) -> None:
        """Give the lease up. If the archive is out of reach, it runs out by itself."""
        self._renew_at = 0.0
        with suppress(Error):
            Lease.objects.filter(name=self.name, holder=self.holder).delete()


@contextmanager
def with_lease(name: str) -> Iterator[None]:
    lease = LeaseLock(name)
    while not lease.keep():
        time.sleep(0.05)
    try:
        yield
    finally:
        lease.release()
