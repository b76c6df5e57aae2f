"""Levels are numbered as in `logging`, with 0 for a line that did not say."""

from timetravel.errors import Invalid

LEVELS = {"DEBUG": 10, "INFO": 20, "WARNING": 30, "ERROR": 40, "CRITICAL": 50}
TRACE = 5
SPELLINGS = {
    name: number
    for number, names in {
        TRACE: "TRACE TRC",
        10: "DEBUG DBG VERBOSE",
        20: "INFO INF INFORMATION INFORMATIONAL NOTICE SUCCESS",
        30: "WARNING WARN WRN",
        40: "ERROR ERR EXCEPTION SEVERE",
        50: "CRITICAL CRIT FATAL FTL PANIC ALERT EMERG EMERGENCY",
    }.items()
    for name in names.split()
}


def level_name(number: int) -> str:
    """A level between two standard ones takes the lower one's name."""
    reached = [name for name, least in LEVELS.items() if number >= least]
    return reached[-1] if reached else "TRACE" if number else "UNKNOWN"


def parse_level(text: str) -> int:
    """A name in any usual spelling, or a number. Empty text is 0, which every line reaches."""
    name = text.strip().upper()
    if name in ("", "UNKNOWN", "NOTSET"):
        return 0
    if name.isascii() and name.isdigit() and len(name) <= 2:
        return int(name)
    if name not in SPELLINGS:
        raise Invalid(f"{text[:40]!r} is not a level. Use {', '.join(LEVELS)}.", field="level")
    return SPELLINGS[name]
