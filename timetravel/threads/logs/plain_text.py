"""The first line of a plain-text record: a time, perhaps a level and a logger, and the message."""

import re

from .entries import SPELLINGS
from .fields import read_logfmt
from .times import EPOCH, STAMP

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LEVELS = "|".join(sorted(SPELLINGS, key=len, reverse=True))
# A lower-case level counts only in brackets or before a colon: "error rate is low" has none.
_LEVEL = (
    rf"(?:[\[<(] *(?P<a>(?i:{_LEVELS})) *[\]>)]|(?P<b>{_LEVELS})\b(?:/[\w-]+)?\]?"
    rf"|(?P<c>(?i:{_LEVELS}))(?=:|\t| +[-|] ))"
)
_GAP = r"(?:[\s:|\],;]|-+(?=\s))*+"
_LOGGER = r"[A-Za-z_][\w.]{0,99}(?::[\w<>]+)?(?::\d+)?"
_BEFORE = re.compile(rf"(?:{_LEVEL}[\s:|-]*+)?\[?")
# At most three columns, such as a logger and a process, may stand before the level.
_AFTER = re.compile(
    rf"(?P<columns>(?:(?:\[[^\]]{{1,200}}\]|[^\s\[]\S{{0,199}}+){_GAP}){{0,3}}?){_LEVEL}"
)
_NAMED = re.compile(
    rf"\[(?P<a>{_LOGGER})\]|(?P<b>{_LOGGER})(?=\s+[-|]\s|\t)"
    rf"|(?![A-Z]\w*:)(?P<c>{_LOGGER})(?<!_id)(?<!Id):(?= )"
)
_DOTTED = re.compile(
    r"(?P<a>[a-z_]\w*+(?:\.\w++)+)(?=[ :])"
    r"(?<!\.json|\.yaml|\.toml)(?<!\.csv|\.txt|\.com)"  # a file or a host is no logger
)
_SKIP = re.compile(_GAP)
# A logger's name before the time, with the level on either side of it.
_NAME_FIRST = re.compile(
    rf"(?:{_LEVEL}[\s:|-]*+)?\[?(?P<name>[A-Za-z_][\w.-]{{0,99}}+)\]?[\s:|-]++(?=.)"
)
# As uvicorn and `logging.basicConfig` write it, perhaps after a time of day or a logger.
_UNTIMED = re.compile(
    rf"(?:\[?\d\d:\d\d:\d\d[\d.,]*\]?[ |-]+|(?P<name>{_LOGGER}) [-|] )?"
    rf"(?:\[(?P<a>(?i:{_LEVELS})) *\]|(?P<b>{_LEVELS})(?::(?P<after>[\w.]+):|(?=[:\s])))"
)


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def read_plain(line: str) -> dict[str, str] | None:
    """The parts of a line that starts with a time, or None."""
    line = line.replace("\xa0", " ")  # as pasted from a web page
    if record := _read_timed(line):
        return record
    if (first := _NAME_FIRST.match(line)) and (record := _read_timed(line[first.end() :])):
        record["level"] = record["level"] or _chosen(first)
        # Without a level, "expires 2026-05-01 10:00" is a sentence.
        if record["level"]:
            return record | {"service" if record.get("logger") else "logger": first["name"]}
    return None


def read_untimed(line: str) -> dict[str, str] | None:
    """A line that starts with a level, and so is a record of its own, though it has no date."""
    if not (found := _UNTIMED.match(line)):
        return None
    logger, message = found["name"] or found["after"] or "", _after(line, found.end())
    if not logger and (named := _NAMED.match(message)):
        logger, message = _chosen(named), _after(message, named.end())
    return {"level": _chosen(found), "logger": logger, "message": message.strip()}


def _read_timed(line: str) -> dict[str, str] | None:
    before = _BEFORE.match(line)
    assert before is not None
    stamp = STAMP.match(line, before.end()) or EPOCH.match(line, before.end())
    if not stamp or line[stamp.end() : stamp.end() + 1].isalnum():
        return None
    record = {"time": stamp[0], "level": _chosen(before)}
    rest, columns = _after(line, stamp.end()), ""
    if not record["level"] and (after := _AFTER.match(rest)) and _are_columns(after["columns"]):
        record["level"], columns = _chosen(after), after["columns"].strip(" \t-|:")
        # "got ERROR from the bank" could be a sentence, so it stays whole.
        whole = re.fullmatch(r"[^\W\d_]+ ", after["columns"]) and after["b"] and after[0][-1] != "]"
        rest, columns = (rest, "") if whole else (_after(rest, after.end()), columns)
    if re.fullmatch(rf"\[?{_LOGGER}\]?", columns):
        record["logger"], columns = columns.strip("[]"), ""
    elif record["level"] and (named := _NAMED.match(rest) or _DOTTED.match(rest)):
        message = _after(rest, named.end())
        record["logger"], rest = (_chosen(named), message) if message else ("", rest)
    record["level"] = record["level"] or (read_logfmt(rest) or {}).get("level", "")
    return record | {"message": f"{columns} {rest}".strip()}


def _are_columns(text: str) -> bool:
    """Whether the text before a level is columns, unlike "payment failed with ERROR 12"."""
    return not re.search(r"(?:^|\s)[^\W\d]+ +[^\W\d]+ +$", text)


def _chosen(found: re.Match[str]) -> str:
    return next((text for name in "abc" if (text := found.groupdict().get(name))), "")


def _after(text: str, place: int) -> str:
    gap = _SKIP.match(text, place)
    return text[gap.end() if gap else place :]
