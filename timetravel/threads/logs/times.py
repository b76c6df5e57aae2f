"""Reading the time of a line. Whatever could mean two moments is refused."""

import datetime as dt
import re
from decimal import Decimal
from typing import NamedTuple
from zoneinfo import ZoneInfo

from timetravel.errors import Invalid

DATE_ORDERS = ("dmy", "mdy")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_HOURS_EAST = {
    "Z": 0,
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
    "WEST": 1,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "MSK": 3,
    "SGT": 8,
    "HKT": 8,
    "JST": 9,
    "KST": 9,
    "AEST": 10,
    "AEDT": 11,
    "NZST": 12,
    "NZDT": 13,
    "EST": -5,
    "EDT": -4,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
}
_SHARED_NAMES = ("CST", "CDT", "IST", "BST", "AST")  # each stands for several zones
_ZONE_NAMES = "|".join([*_HOURS_EAST, *_SHARED_NAMES])
_MONTH = rf"(?i:{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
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
OFFSETS = tuple(
    dt.timedelta(hours=hours)
    for hours in (
        *range(-12, 15),
        -9.5,
        -3.5,
        -2.5,
        3.5,
        4.5,
        5.5,
        5.75,
        6.5,
        8.75,
        9.5,
        10.5,
        12.75,
        13.75,
    )
)
_QUARTER = dt.timedelta(minutes=15)
_COLLECTED_WITHIN = dt.timedelta(minutes=2)


class Moment(NamedTuple):
    time: dt.datetime
    # What the line's clock showed, as if in UTC. Set only where the line named no zone.
    shown: dt.datetime | None = None

    def settled_by(self, collected: "Moment") -> "Moment":
        """A wrapper that names its zone tells the zone of the line in it."""
        if self.shown is None or collected.shown is not None:
            return self
        offset = round((self.shown - collected.time) / _QUARTER) * _QUARTER
        if offset in OFFSETS and abs(self.shown - offset - collected.time) <= _COLLECTED_WITHIN:
            return Moment(self.shown - offset)
        return self


class Clock:
    """Holds what a file leaves unsaid: its time zone, and which of day and month comes first."""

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
        clock = found["clock"]
        parts = clock.split(":") if ":" in clock else re.findall("..", clock)
        hour, minute, second = [*map(int, parts), 0][:3]
        if found["half"]:
            if not 1 <= hour <= 12:
                raise ValueError
            hour = hour % 12 + 12 * (found["half"] in "Pp")
        micro = int((found["fraction"] or "").ljust(6, "0")[:6])
        return dt.datetime(*self._date(found["date"]), hour, minute, second, micro)

    def _date(self, text: str) -> tuple[int, int, int]:
        numbers = re.findall(r"\d+", text)
        if text.isdigit():
            return int(text[:4]), int(text[4:6]), int(text[6:])
        if len(numbers) == 3 and len(numbers[0]) == 4:
            return int(numbers[0]), int(numbers[1]), int(numbers[2])
        if len(numbers[-1]) != 4:
            raise Invalid("has no year of four digits")
        year = int(numbers[-1])
        if name := re.search("[a-z]{3}", text.lower()):
            return year, _MONTHS.index(name[0]) + 1, int(numbers[0])
        first, second = int(numbers[0]), int(numbers[1])
        if not self._order and first != second and max(first, second) <= 12:
            raise Invalid("could have the day or the month first: set the date order, dmy or mdy")
        day_first = self._order == "dmy" if self._order else first > 12
        return (year, second, first) if day_first else (year, first, second)

    def _place(self, local: dt.datetime, found: re.Match[str]) -> dt.datetime:
        name = (found["zone"] or "").upper()
        if found["offset"]:
            return local.replace(tzinfo=_fixed(found["offset"]))
        if name in _HOURS_EAST:
            return local.replace(tzinfo=dt.timezone(dt.timedelta(hours=_HOURS_EAST[name])))
        early, late = (local.replace(tzinfo=self._zone, fold=fold) for fold in (0, 1))
        if name:
            if named := [moment for moment in (early, late) if moment.tzname() == name]:
                return named[0]
            raise Invalid(f"has {name}, which names several zones: set the time zone")
        if early.utcoffset() != late.utcoffset():
            raise Invalid(f"falls in a clock change of {self.zone_name}: set an offset as the zone")
        return early


def _fixed(text: str) -> dt.tzinfo | None:
    if text.upper() in ("UTC", "Z"):
        return dt.UTC
    if not (found := re.fullmatch(r"(?:UTC)?([-+])(\d\d?):?(\d\d)?", text)):
        return None
    offset = dt.timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
    return dt.timezone(-offset if found[1] == "-" else offset)


def _from_epoch(text: str) -> dt.datetime:
    """From 2001 to 2286, the number of digits tells seconds from ms, µs and ns."""
    number = Decimal(text.replace(",", "."))
    if text.startswith("0"):
        raise ValueError
    return _START + dt.timedelta(microseconds=int(number.scaleb(15 - number.adjusted())))
