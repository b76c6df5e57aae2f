"""Reading the time of a line. Whatever could mean two moments is refused."""

import datetime as dt
import re
from collections import defaultdict
from decimal import Decimal
from functools import cache
from itertools import product
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from dateutil import parser

from timetravel.errors import Invalid

DATE_ORDERS = ("dmy", "mdy")
# The words that count as a zone after a time. The tz database says what they mean.
_SHARED_NAMES = ("CST", "CDT", "IST", "BST", "AST")  # each stands for several zones
_ZONE_NAMES = (
    "Z|UTC|GMT|WET|WEST|CET|CEST|EET|EEST|MSK|SGT|HKT|JST|KST|AEST|AEDT|NZST|NZDT"
    f"|EST|EDT|MST|MDT|PST|PDT|{'|'.join(_SHARED_NAMES)}"
)
_ALIASES = {"GMT": "UTC", "SGT": "+08"}  # the tz database has only a number for Singapore
_PACIFIC = {"PST": "-08", "PDT": "-07"}  # unless the file's zone has the name, as Manila does
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
STAMP = re.compile(
    rf"""(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{{0,6}},?\ )?
    (?P<date>\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}} | \d{{8}}(?=T)
      | \d\d?[-/\ ]{_MONTH}[-/\ ]\d{{2,4}} | {_MONTH}\ \ ?\d\d?(?:,?\ \d{{4}})?)
    (?:[Tt:_]|,?\ {{1,2}}|\ @\ )
    (?P<clock>\d\d?:\d\d(?::\d\d)?|(?<=T)\d{{6}})(?:[.,:](?P<fraction>\d{{1,9}}))?
    (?:\s?(?P<half>[AaPp])\.?[Mm]\b\.?)?
    (?:(?:\ ?(?:UTC|GMT)|\ (?=[-+]\d\d:?\d\d))?
        (?P<offset>[-+](?:\d\d:?\d\d|\d\d?))(?![\w.])(?:\ [A-Z]{{3,4}}$)?
      | \ ?(?P<zone>{_ZONE_NAMES}|(?<!\ )z)\b)?""",
    re.VERBOSE | re.ASCII,
)
EPOCH = re.compile(r"(?:\d{10}|\d{13}|\d{16}|\d{19})(?:[.,]\d{1,12})?", re.ASCII)
_START = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
# How far ahead of UTC the world's clocks are.
_ODD_HOURS = (-9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 8.75, 9.5, 10.5, 12.75, 13.75)
OFFSETS = tuple(dt.timedelta(hours=hours) for hours in (*range(-12, 15), *_ODD_HOURS))
_QUARTER = dt.timedelta(minutes=15)
_COLLECTED_WITHIN = dt.timedelta(minutes=2)


class Moment(NamedTuple):
    time: dt.datetime
    # What the line's clock showed, as if in UTC. Set only where the line named no zone.
    shown: dt.datetime | None = None

    def in_zone_of(self, collected: "Moment") -> "Moment":
        """This moment, in the zone that its wrapper's time shows it to be in, if any."""
        if self.shown is None or collected.shown is not None:
            return self
        offset = round((self.shown - collected.time) / _QUARTER) * _QUARTER
        if offset in OFFSETS and abs(self.shown - offset - collected.time) <= _COLLECTED_WITHIN:
            return Moment(self.shown - offset)
        return self


class Clock:
    """Reads times, given what a file leaves unsaid: its zone, and whether the day comes first."""

    def __init__(self, zone: str = "", date_order: str = "") -> None:
        self.zone_name, self._order = zone.strip() or "UTC", date_order
        self.has_zone = bool(zone.strip())
        if date_order not in ("", *DATE_ORDERS):
            raise Invalid("The date order must be dmy or mdy.", field="date_order")
        try:
            self._zone = _fixed(self.zone_name) or ZoneInfo(self.zone_name)
        except (ValueError, KeyError, OSError):
            message = f"{zone[:40]!r} is not a time zone such as Europe/Paris or +02:00."
            raise Invalid(message, field="timezone") from None

    def read(self, value: object) -> dt.datetime:
        return self.moment(value).time

    def moment(self, value: object) -> Moment:
        text = " ".join(str(value).split()).removeprefix("'")
        try:
            if EPOCH.fullmatch(text):
                return Moment(_from_epoch(text))
            if found := STAMP.fullmatch(text):
                local = self._local(found)
                time = self._place(local, found).astimezone(dt.UTC)
                if time.year < 1970:
                    raise Invalid("is before 1970")
                has_zone = found["offset"] or found["zone"]
                return Moment(time, None if has_zone else local.replace(tzinfo=dt.UTC))
            raise Invalid("is not a date with a time of day, nor an epoch time")
        except Invalid as error:
            raise Invalid(f"the time {text[:40]!r} {error}") from None
        except (ValueError, OverflowError):
            raise Invalid(f"the time {text[:40]!r} does not exist") from None

    def _local(self, found: re.Match[str]) -> dt.datetime:
        """What the clock showed. The parsers get no zone: dateutil reads GMT+3 as UTC-3."""
        half = f" {found['half']}m" if found["half"] else ""
        try:
            local = dt.datetime.fromisoformat(f"{found['date']}T{found['clock']}{half}")
        except ValueError:
            local = self._parse(found["date"], found["clock"] + half)
        return local.replace(microsecond=int((found["fraction"] or "").ljust(6, "0")[:6]))

    def _parse(self, date: str, clock: str) -> dt.datetime:
        """Read a date with dateutil, which must not guess its year or the order of its parts."""
        numbers = re.findall(r"\d+", date)
        year_first = len(numbers[0]) >= 4
        if not year_first and len(numbers[-1]) != 4:
            raise Invalid("has no year of four digits")
        day_first = False
        if len(numbers) == 3 and not year_first:
            first, second = int(numbers[0]), int(numbers[1])
            if not self._order and first != second and max(first, second) <= 12:
                raise Invalid(
                    "could have the day or the month first: set the date order, dmy or mdy"
                )
            day_first = self._order == "dmy" if self._order else first > 12
        # Three letters name a month in more languages than dateutil knows.
        words = " ".join(re.findall(r"(\d+|[A-Za-z]{3})[a-z]*", date))
        local = parser.parse(f"{words} {clock}", dayfirst=day_first)
        # Where the parts do not fit in this order, dateutil tries another.
        if len(numbers) == 3:
            expected = [local.day, local.month] if day_first else [local.month, local.day]
        else:
            expected = [local.day]
        expected.insert(0 if year_first else len(expected), local.year)
        if len(numbers) > 1 and list(map(int, numbers)) != expected:
            raise ValueError
        return local

    def _place(self, local: dt.datetime, found: re.Match[str]) -> dt.datetime:
        """The local time in the zone that its line names, or else in the file's."""
        name = (found["zone"] or "").upper()
        if zone := _fixed(found["offset"] or _ALIASES.get(name, name)):
            return local.replace(tzinfo=zone)
        early, late = (local.replace(tzinfo=self._zone, fold=fold) for fold in (0, 1))
        if named := [moment for moment in (early, late) if moment.tzname() == name]:
            return named[0]
        if name in _PACIFIC:
            return local.replace(tzinfo=_fixed(_PACIFIC[name]))
        if name:
            offsets = _offsets_by_name().get(name, set())
            if name in _SHARED_NAMES or len(offsets) != 1:
                raise Invalid(f"has {name}, which names several zones: set the time zone")
            return local.replace(tzinfo=dt.timezone(min(offsets)))
        if early.utcoffset() != late.utcoffset():
            raise Invalid(f"falls in a clock change of {self.zone_name}: set an offset as the zone")
        return early


@cache
def _offsets_by_name() -> dict[str | None, set[dt.timedelta]]:
    """The offsets that each abbreviation stands for this year, anywhere in the world."""
    offsets, year = defaultdict(set), dt.datetime.now(dt.UTC).year
    for zone, month in product(map(ZoneInfo, available_timezones()), (1, 7)):
        time = dt.datetime(year, month, 1, tzinfo=zone)
        offsets[time.tzname()].add(time.utcoffset() or dt.timedelta())
    return offsets


def _fixed(text: str) -> dt.tzinfo | None:
    if text.upper() in ("UTC", "Z"):
        return dt.UTC
    if not (found := re.fullmatch(r"(?:UTC)?([-+])(\d\d?):?(\d\d)?", text)):
        return None
    offset = dt.timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
    return dt.timezone(-offset if found[1] == "-" else offset)


def _from_epoch(text: str) -> dt.datetime:
    """An epoch time. From 2001 to 2286, its digits tell seconds from ms, µs and ns."""
    number = Decimal(text.replace(",", "."))
    if text.startswith("0"):
        raise ValueError
    return _START + dt.timedelta(microseconds=int(number.scaleb(15 - number.adjusted())))
