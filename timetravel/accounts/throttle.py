"""Limits on guessing. They are kept in the archive, so they need no setting and no cache."""

import datetime as dt
import math
from typing import Any

from django.db.models import F, QuerySet
from django.utils import timezone
from django.utils.crypto import salted_hmac

from timetravel import conf
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import TimetravelError
from timetravel.formats.english import counted
from timetravel.models import SignInCount, TrailQuota

from .permissions import Permission, require
from .users import find_user, lock_accounts

_STRANGER = Actor("stranger", "Somebody")
ENTRIES_AN_HOUR = 20


class Throttled(TimetravelError):
    def __init__(self, until: dt.datetime) -> None:
        self.seconds = max(1, math.ceil((until - timezone.now()).total_seconds()))
        minutes = math.ceil(self.seconds / 60)
        super().__init__(
            f"Too many failed attempts. Try again in {counted(minutes, 'minute')}, "
            "or ask an admin to lift the lock."
        )


class SignInAttempt:
    """One try at signing in. Making it raises `Throttled` if a limit is spent.

    It is counted before it is checked, so that guesses sent all at once get no more tries.
    """

    def __init__(self, method: str, address: str, name: str = "") -> None:
        config = conf.current().sign_in
        self._period = dt.timedelta(seconds=config.lock_period)
        self._method, self._address = method, address
        # A project's own backend may ignore case, and each spelling must not get its own tries.
        user = name and (find_user(name) or find_user(name, "iexact"))
        self._name = user.get_username() if user else ""
        scopes = [(address, "", config.attempts_per_address)]
        if name := self._name or name.casefold():
            scopes += [("", name, config.attempts_per_name), (address, name, config.attempts)]
        self._scopes = {_key(method, *scope[:2]): scope for scope in scopes}
        self._refuse_if_spent()  # without a lock, so that a flood writes nothing
        with lock_accounts():
            now = timezone.now()
            SignInCount.objects.filter(ends_at__lte=now).delete()
            self._refuse_if_spent()
            for key, (where, who, _) in self._scopes.items():
                fresh = {"method": method, "address": where, "ends_at": now + self._period}
                named = {"name": self._name if who else "", "any_name": not who}
                SignInCount.objects.get_or_create(key=key, defaults=fresh | named)
            self._counts().update(count=F("count") + 1)

    def _counts(self) -> QuerySet[SignInCount]:
        return SignInCount.objects.filter(key__in=self._scopes, ends_at__gt=timezone.now())

    def _spent(self) -> list[SignInCount]:
        return [row for row in self._counts() if row.count >= self._scopes[row.key][2]]

    def _refuse_if_spent(self) -> None:
        if spent := self._spent():
            raise Throttled(max(row.ends_at for row in spent))

    @lock_accounts()
    def succeeded(self) -> None:
        """Forget this name's failures only, or one known password would buy guesses at others."""
        self._counts().filter(any_name=False, address=self._address).delete()
        self.withdraw()

    def withdraw(self) -> None:
        self._counts().filter(count__gt=0).update(count=F("count") - 1, locked=False)

    @lock_accounts()
    def failed(self, reason: str = "") -> None:
        details = {"method": self._method, "address": self._address}
        details |= {"user": self._name} if self._name else {}
        _record_within_quota(Event.SIGN_IN_FAILED, details | ({"reason": reason} if reason else {}))
        for row in self._spent():
            if not row.locked:
                row.locked, row.ends_at = True, timezone.now() + self._period
                row.save()
                until = row.ends_at.isoformat(timespec="seconds")
                _record_within_quota(Event.SIGN_IN_LOCKED, _described(row) | {"until": until})


def _key(method: str, address: str, name: str) -> str:
    """The digest of one limit. It is keyed, because people type passwords into the name field."""
    text = ascii((method, address, name))
    return salted_hmac("timetravel.sign-in", text, algorithm="sha256").hexdigest()


def _described(row: SignInCount) -> dict[str, Any]:
    details = {"method": row.method, "address": row.address or "any"}
    return details | ({"user": row.name} if row.name else {})


def _record_within_quota(event: Event, details: dict[str, Any]) -> None:
    """Record or else only count it. Real users have their own quota, which noise cannot fill."""
    now = timezone.now()
    quota, _ = TrailQuota.objects.get_or_create(kind=f"{event.value} {'user' in details}")
    if quota.ends_at <= now or not quota.listed:
        quota.ends_at, quota.listed = now + dt.timedelta(hours=1), 0
    if quota.listed >= ENTRIES_AN_HOUR:
        quota.left_out += 1
        quota.save()
        return
    if quota.left_out:
        details["earlier_ones_left_out"] = quota.left_out
    quota.listed, quota.left_out = quota.listed + 1, 0
    quota.save()
    if quota.listed == ENTRIES_AN_HOUR:
        details["only_counted_until"] = quota.ends_at.isoformat(timespec="seconds")
    record(event, actor=_STRANGER, details=details)


def locks() -> QuerySet[SignInCount]:
    return SignInCount.objects.filter(locked=True, ends_at__gt=timezone.now()).order_by("-ends_at")


@lock_accounts()
def lift_locks(*, actor: Actor, name: str | None = None, key: int | None = None) -> int:
    """Lift the locks on a user, the one with this key, or else all. Returns their number."""
    require(actor, Permission.ADMINISTER)
    found = locks() if name is None else locks().filter(name=name)
    lifted = list(found if key is None else found.filter(pk=key))
    found.filter(pk__in=[row.pk for row in lifted]).delete()
    if lifted:
        details = _described(lifted[0]) if len(lifted) == 1 else {"user": name} if name else {}
        record(Event.SIGN_IN_UNLOCKED, actor=actor, details=details | {"count": len(lifted)})
    return len(lifted)
