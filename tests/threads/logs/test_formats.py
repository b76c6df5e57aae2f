import codecs
import datetime as dt
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.threads.logs.lines import AT, jsonl, read
from timetravel.errors import Invalid
from timetravel.threads.logs import files
from timetravel.threads.logs.entries import MAX_LINE_CHARS, BadLine, LogEntry
from timetravel.threads.logs.times import Clock

MOMENT = dt.datetime(2026, 3, 4, 9, 14, 2, tzinfo=dt.UTC)
SAMPLES = {
    "json": jsonl({"level": "WARNING", "message": "café, stale", "thread_id": "t-1"}),
    "nested": '{"ts": 1772615642000, "severity": "warn", "event": "café, stale", '
    '"extra": {"threadId": "t-1"}}\n',
    "pino": '{"time": 1772615642000, "level": 40, "pid": 1, "hostname": "a", '
    '"msg": "café, stale", "threadId": "t-1"}\n',
    "loguru": '{"text": "all of it", "record": {"time": {"timestamp": 1772615642.0}, '
    '"level": {"name": "WARNING", "no": 30}, "message": "café, stale", "thread": {"id": 7}, '
    '"extra": {"thread_id": "t-1"}}}\n',
    "array": json.dumps(
        [{"time": AT, "levelno": 30, "msg": "café, stale", "thread_id": "t-1"}], indent=2
    ),
    "logfmt": f'ts={AT} lvl=warn msg="café, stale" thread_id=t-1\n',
    "commas": f'time,level,message,thread_id\n{AT},WARNING,"café, stale",t-1\n',
    "semicolons": f"sep=;\nAn export\nTime;Level;Message;Thread ID\n{AT};Warn;café, stale;t-1\n",
    "tabs": "date\ttime\tlevel\tmsg\tthreadId\n2026-03-04\t09:14:02\tWARN\tcafé, stale\tt-1\n",
}
SAVED = {
    "utf-8": str.encode,
    "windows": lambda text: codecs.BOM_UTF8 + f"\n{text}\n\n".replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("sample", SAMPLES)
def test_every_format_gives_the_same_line_however_it_was_saved(sample, saved):
    (entry,) = read(SAVED[saved](SAMPLES[sample]))
    assert (entry.time, entry.level) == (MOMENT, 30)
    assert (entry.message, entry.thread_id) == ("café, stale", "t-1")


@pytest.mark.parametrize(
    ("line", "level", "logger", "message"),
    [
        ("{} ERROR shop.pay: it failed", 40, "shop.pay", "it failed"),
        ("{},000 - shop - WARNING - it failed", 30, "shop", "it failed"),
        ("{}.000 | INFO     | shop:pay:12 - it failed", 20, "shop:pay:12", "it failed"),
        ("{} [\x1b[33mwarning  \x1b[0m] it failed", 30, "", "it failed"),
        ("[{},000: INFO/MainProcess] it failed", 20, "", "it failed"),
        ("[DEBUG] {} it failed", 10, "", "it failed"),
        ("{}\xa0INFO\xa0it failed", 20, "", "it failed"),
        ("{} INFO Error: it failed", 20, "", "Error: it failed"),
        ("{} payment failed with ERROR 12", 0, "", "payment failed with ERROR 12"),
        ("{} got ERROR from the bank", 40, "", "got ERROR from the bank"),
        ("{} level=warn days=3", 30, "", "level=warn days=3"),
        ("{} -5 items left", 0, "", "-5 items left"),
    ],
)
def test_plain_text_is_split_without_losing_words(line, level, logger, message):
    (entry,) = read(line.format("2026-03-04 09:14:02"))
    assert (entry.time, entry.level, entry.logger, entry.message) == (
        MOMENT,
        level,
        logger,
        message,
    )


def test_a_traceback_and_further_lines_stay_with_their_record():
    traceback = 'Traceback (most recent call last):\n  File "a.py"\n    x=1\n\nValueError: no card'
    text = f'{AT} ERROR failed (thread_id=t-1, order_id="ORD 7").\n{{"a": 1}}\n{traceback}\n\n'
    failed, after = read(f"{text}{AT} INFO next thread_id=None checkpoint_id: 1f0.\x00")
    assert (failed.traceback, failed.thread_id) == (traceback, "t-1")
    assert (failed.message[-9:], failed.fields) == ('\n{"a": 1}', {"order_id": "ORD 7"})
    assert (after.thread_id, after.checkpoint_id) == ("", "1f0")


@pytest.mark.parametrize(
    "time",
    [
        *(1772615642, 1772615642.0, "1772615642000", 1772615642 * 10**6, 1772615642 * 10**9),
        *("2026-03-04T10:14:02+01:00", "2026-03-04 04:14:02 -0500", "2026/03/04 10:14:02 CET"),
        *("20260304T091402Z", "2026-03-04T09:14:02.000000999Z", "04/Mar/2026:09:14:02 +0000"),
        *("Wed, 04 Mar 2026 09:14:02 GMT", "March 4, 2026 9:14:02 AM", "2026-03-04 11:14:02+02"),
        *("2026-03-04 12:14:02 GMT+3", "2026-03-04 18:14:02 JST", "2026-03-04 17:14:02 SGT"),
        *("2026.3.4 9:14:02 a.m.", "2026-03-04 01:14:02 PST", "2026-03-04 02:14:02 PDT"),
    ],
)
def test_the_usual_spellings_of_a_time_mean_the_same_moment(time):
    assert Clock().read(time) == MOMENT


@pytest.mark.parametrize(
    ("time", "cause"),
    [
        ("04/03/2026 09:14:02", "day or the month first"),
        ("04/03/26 09:14:02", "no year"),
        ("Mar  4 09:14:02", "no year"),
        ("2026-03-04 09:14:02 IST", "several zones"),
        ("2026-03-04 09:14:02 BST", "several zones"),
        ("2026-01-04 09:14:02 CST", "several zones"),
        ("2026/25/03 09:14:02", "does not exist"),
        ("Mar 4, 0026 09:14:02", "does not exist|before 1970"),
        ("2026-03-04 09:14:02 XYZ", "is not a date"),
        ("2026-10-25 02:30:00", "clock change"),
        ("2026-02-30 09:14:02", "does not exist"),
        *((time, "is not a date") for time in ("2026-03-04", 46085.38, "1.77262E+12", True)),
    ],
)
def test_a_doubtful_time_is_refused_with_its_cause(time, cause):
    with pytest.raises(Invalid, match=cause):
        Clock("Europe/Paris").read(time)


def test_options_give_the_zone_the_date_order_and_the_encoding():
    data = "04/03/2026 10:14:02 INFO café\n".encode("cp1252")
    assert "--encoding" in read(data)[0].reason
    (entry,) = read(data, "cp1252", zone="Europe/Paris", date_order="dmy")
    assert (entry.time, entry.message) == (MOMENT, "café")
    assert Clock("Asia/Kolkata", "mdy").read("3/4/2026 2:44:02 PM IST") == MOMENT
    with pytest.raises(Invalid, match="not a time zone"):
        Clock("Paris")


def test_a_date_that_does_not_fit_the_given_order_is_not_turned_round():
    assert Clock(date_order="dmy").read("2026/03/04 09:14:02") == MOMENT
    for order, time in (("dmy", "03/25/2026 09:14:02"), ("mdy", "25/03/2026 09:14:02")):
        with pytest.raises(Invalid, match="does not exist"):
            Clock(date_order=order).read(time)


@pytest.mark.parametrize(
    ("zone", "time"),
    [("America/Chicago", "03:14:02 CST"), ("Asia/Shanghai", "17:14:02 CST")],
)
def test_a_doubtful_zone_name_needs_the_zone(zone, time):
    with pytest.raises(Invalid, match="set the time zone"):
        Clock().read(f"2026-03-04 {time}")
    assert Clock(zone).read(f"2026-03-04 {time}") == MOMENT


def test_pst_is_pacific_unless_the_given_zone_has_its_own():
    for zone in ("Europe/Paris", "America/Los_Angeles"):
        assert Clock(zone).read("2026-03-04 01:14:02 PST") == MOMENT
    assert Clock("Asia/Manila").read("2026-03-04 17:14:02 PST") == MOMENT


@pytest.mark.parametrize("encoding", ["utf-16le", "utf-16be"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_utf_16_without_a_mark_is_refused_until_it_is_named(sample, encoding):
    data = SAMPLES[sample].encode(encoding)
    for wrong in ("", "cp1252", "utf-16"):
        with pytest.raises(Invalid, match="--encoding"):
            read(data, wrong)
    assert read(data, encoding) == read(SAMPLES[sample])


def test_what_was_appended_in_another_encoding_joins_no_message():
    start, more = f"{AT} INFO first\n".encode() * 30, f"{AT} INFO second\n"
    assert "--encoding" in read(start + more.encode("utf-16le"))[-1].reason


@pytest.mark.parametrize("sample", sorted(SAMPLES.keys() - {"semicolons"}))  # a title is no row
def test_files_that_were_joined_with_their_marks_are_read(sample):
    marked = f"{SAMPLES[sample].rstrip()}\n".encode("utf-8-sig")
    assert read(marked + marked) == read(marked) * 2


@pytest.mark.parametrize("name", ["klingon", "hex", "a\x00"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(Invalid, match="is not an encoding"):
        read(SAMPLES["json"], name)


def test_bad_lines_are_reported_by_number_and_the_rest_are_kept():
    good = jsonl({"message": "kept"})
    deep = f'{{"time": "{AT}", "a": {"[" * 40}{"]" * 40}}}\n'
    bad = [
        '{"time": \n',
        "\n",
        '{"msg": "x"}\n',
        deep,
        '{"a":' * 9999 + "\n",
        "x" * MAX_LINE_CHARS * 3,
    ]
    first, *refused, last = read(good + "".join(bad) + "\n" + good)
    assert first == last
    assert [(line.number, line.reason) for line in refused] == [
        (2, "it is not valid JSON at column 9"),
        (4, "it has no time"),
        (5, "it is nested more than 32 deep"),
        (6, "it is nested more than 32 deep"),
        (7, "it is longer than 1,048,576 characters"),
    ]


def test_a_bad_csv_row_does_not_take_the_next_rows_with_it():
    rows = ['"two\nlines"', '"never closed', "kept", "one,too many", '"quoted"']
    found = read("time,message\n" + "".join(f"{AT},{row}\n" for row in rows))
    told = [line.number if isinstance(line, BadLine) else line.message for line in found]
    assert told == ["two\nlines", 4, "kept", 6, "quoted"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(b"x" * 2**21), "more than 1 MiB"),
        (gzip.compress(b"some text")[:-6], "cut short"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00 a spreadsheet", "not text"),
    ],
    ids=["large", "damaged", "binary"],
)
def test_an_unusable_file_is_refused_whole(data, cause, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(Invalid, match=cause):
        read(data)


def test_logfmt_keeps_unquoted_words_and_repeated_names():
    (entry,) = read(f"ts={AT} msg=rate is stale tag=a tag=b")
    assert (entry.message, entry.fields) == ("rate is stale", {"tag": "a", "tag 4": "b"})


def test_a_line_of_too_many_fields_is_refused_rather_than_cut():
    (line,) = read(f"ts={AT} " + "tag= " * 100_000)
    assert line == BadLine(1, "it has more than 1,000 fields")


def test_the_operating_systems_thread_is_not_a_thread_id():
    (entry,) = read(jsonl({"message": "x", "thread": {"id": 7}, "level": "loud"}))
    assert (entry.thread_id, entry.level, entry.fields) == (
        "",
        0,
        {"thread.id": 7, "level": "loud"},
    )


PIECES = [AT, "time", "msg", "INFO", "Traceback (", "1e999", *" \n\t,;=\"'{}[]:\\é"]


@given(st.lists(st.sampled_from(PIECES), max_size=40), st.sampled_from(["", *SAMPLES.values()]))
def test_any_text_gives_only_entries_and_bad_lines(pieces, start):
    assert all(isinstance(found, LogEntry | BadLine) for found in read(start + "".join(pieces)))
