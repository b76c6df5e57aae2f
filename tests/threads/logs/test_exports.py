"""What logging libraries write, inside what collectors wrap it in."""

import csv
import datetime as dt
import io
import json

import pytest
import structlog
from hypothesis import given
from hypothesis import strategies as st

from tests.threads.logs.lines import AT, jsonl, read
from timetravel.threads.logs.entries import BadLine, LogEntry

MOMENT = dt.datetime(2026, 3, 4, 9, 14, 2, 120000, tzinfo=dt.UTC)
TRACEBACK = [
    "Traceback (most recent call last):",
    '  File "shop.py", line 7, in refund',
    "    rate = rates[currency]",
    "KeyError: 'rate'",
    "",
    "The above exception was the direct cause of the following exception:",
    "",
    "Traceback (most recent call last):",
    '  File "shop.py", line 9, in refund',
    "shop.errors.NoRate: for GBP",
]
STRUCTURED = {
    "ts": MOMENT.isoformat(),
    "level": "error",
    "msg": "refund failed",
    "thread_id": "t-1",
}
WRITTEN = {
    "plain": ["2026-03-04 09:14:02,120 ERROR shop: refund failed thread_id=t-1", *TRACEBACK],
    "logger first": ["shop 2026-03-04 09:14:02,120 ERROR refund failed thread_id=t-1", *TRACEBACK],
    "json": [json.dumps(STRUCTURED | {"exception": "\n".join(TRACEBACK)})],
    "json, then a traceback": [json.dumps(STRUCTURED), *TRACEBACK],
    "logfmt": [
        f'ts={MOMENT.isoformat()} level=error msg="refund failed" thread_id=t-1',
        *TRACEBACK,
    ],
}
NEXT = "2026-03-04 09:14:02,500 INFO shop: next thread_id=t-2"


def stamp(n):
    return f"2026-03-04T09:14:02.{121 + n}456789Z"


def millis(n):
    return 1772615642121 + n


def each(wrap):
    return lambda lines: "".join(f"{wrap(n, line)}\n" for n, line in enumerate(lines))


def listed(wrap, around=lambda records: records, indent=2):
    return lambda lines: json.dumps(
        around([wrap(*line) for line in enumerate(lines)]), indent=indent
    )


def docker(n, line, stream="stderr"):
    return json.dumps({"log": f"{line}\n", "stream": stream, "time": stamp(n)}, separators=",:")


def google(n, line):
    resource = {"type": "k8s_container", "labels": {"pod_name": "agent-1", "node_name": "gke-7"}}
    return {"textPayload": line, "timestamp": stamp(n), "severity": "INFO", "resource": resource}


def cloudwatch(n, line):
    return {"timestamp": millis(n), "message": line, "ingestionTime": millis(900)}


def insights(n, line):
    return [{"field": "@timestamp", "value": stamp(n)}, {"field": "@message", "value": line}]


def loki(n, line):
    return {"line": line, "timestamp": str(millis(n) * 10**6), "fields": {"node_name": "gke-7"}}


def datadog(lines):
    rows = [(stamp(n), "web-1", "agent", line) for n, line in enumerate(lines)]
    csv.writer(text := io.StringIO()).writerows(
        [("Date", "Host", "Service", "Content"), *rows[::-1]]
    )
    return text.getvalue()


def datadog_api(n, line, status="info", /, **own):
    found = {"timestamp": stamp(n), "status": status, "service": "agent", "message": line}
    return {"id": f"AQ{n}", "type": "log", "attributes": found | {"attributes": own, "tags": []}}


EXPORTS = {
    "bare": each(lambda n, line: line),
    "docker's json-file": each(docker),
    "docker logs -t": each(lambda n, line: f"{stamp(n)} {line}"),
    "compose": each(lambda n, line: f"\x1b[36magent-1  | \x1b[0m{line}"),
    "compose, pasted": each(lambda n, line: f"agent-1\xa0\xa0|\xa0{line}"),
    "compose -t": each(lambda n, line: f"agent-1  | {stamp(n)} {line}"),
    "kubectl --prefix": each(lambda n, line: f"[pod/agent-7d9/app] {line}"),
    "containerd": each(lambda n, line: f"{stamp(n)} stderr F {line}"),
    "journalctl": each(lambda n, line: f"Mar 04 09:14:02 web-1 agent[412]: {line}"),
    "heroku": each(lambda n, line: f"{stamp(n)} app[web.1]: {line}"),
    "google, newest first": listed(google, lambda records: records[::-1]),
    "loki": listed(loki),
    "logcli": each(lambda n, line: f'{stamp(n)} {{app="agent", pod="a-1"}} {line}'),
    "logcli, all labels shared": each(lambda n, line: f"{stamp(n)} {{}} {line}"),
    "loki's API": listed(
        lambda n, line: [str(millis(n) * 10**6), line],
        lambda values: {"data": {"result": [{"stream": {"app": "agent"}, "values": values}]}},
    ),
    "aws": listed(cloudwatch, lambda events: {"events": events, "nextForwardToken": "f/1"}),
    "aws, on one line": listed(cloudwatch, lambda events: {"events": events}, None),
    "aws logs tail": each(lambda n, line: f"{stamp(n)} ecs/agent/0f3a {line}"),
    "aws insights": listed(insights, lambda rows: {"results": rows, "status": "Complete"}),
    "docker in cloudwatch": listed(lambda n, line: cloudwatch(n, docker(n, line))),
    "datadog": datadog,
    "datadog's API": listed(datadog_api, lambda logs: {"data": logs, "meta": {"status": "done"}}),
}


def words(lines):
    return [line.strip() for line in lines if line.strip()]


@pytest.mark.slow
@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("written", WRITTEN)
def test_a_line_reads_the_same_in_any_wrapper(written, export):
    found = read(EXPORTS[export]([*WRITTEN[written], NEXT]))
    failed, after = sorted(found, key=lambda entry: entry.time)
    assert (failed.time, failed.level, failed.thread_id, failed.node) == (MOMENT, 40, "t-1", "")
    assert failed.message.removesuffix(" thread_id=t-1") == "refund failed"
    assert words(failed.traceback.splitlines()) == words(TRACEBACK)
    assert (after.level, after.thread_id, after.traceback) == (20, "t-2", "")


@pytest.mark.parametrize(
    "export", ["docker's json-file", "docker logs -t", "aws", "datadog", "loki"]
)
def test_a_line_with_no_time_has_that_of_its_wrapper(export):
    lines = ["ERROR:shop:refund failed thread_id=t-1", *TRACEBACK, "sent thread_id=t-2"]
    failed, printed = read(EXPORTS[export](lines))
    assert (failed.time.replace(microsecond=120000), failed.level) == (MOMENT, 40)
    assert (failed.thread_id, failed.traceback[-7:]) == ("t-1", "for GBP")
    assert (printed.message, printed.thread_id) == ("sent thread_id=t-2", "t-2")


def test_an_attribute_in_datadogs_csv_is_read_without_its_quotes():
    row = f'{stamp(0)},"""t-1""","""ORD-7""","""stale"""'
    (entry,) = read(f"Date,@thread_id,@order_id,Message\n{row}\n")
    assert (entry.thread_id, entry.message) == ("t-1", '"stale"')
    assert entry.fields == {"@order_id": "ORD-7"}


@pytest.mark.parametrize("own", [{}, {"thread_id": "t-1"}, {"thread_id": "t-1", "status": "debug"}])
def test_the_status_in_datadogs_api_is_the_level(own):
    statuses = ["error", "warn", "info"]
    logs = [datadog_api(n, "refund thread_id=t-1", name, **own) for n, name in enumerate(statuses)]
    for text in (json.dumps({"data": logs}), "\n".join(map(json.dumps, logs))):
        found = [(entry.level, entry.thread_id) for entry in read(text)]
        assert found == [(40, "t-1"), (30, "t-1"), (20, "t-1")]


def test_an_applications_own_status_is_no_level():
    own = {"time": stamp(0), "message": "paid", "thread_id": "t-1"}
    lines = [own | {"status": "error"}, own | {"attributes": {"status": "error"}}]
    assert [entry.level for entry in read("\n".join(map(json.dumps, lines)))] == [0, 0]


def test_a_wrapper_tells_the_zone_and_the_date_of_the_line_in_it():
    lines = ["2026-03-04 14:44:02,120 INFO in India", "04/03/2026 10:14:02 INFO which month?"]
    india, doubtful = read(EXPORTS["docker's json-file"](lines))
    assert (india.time, india.shown_time) == (MOMENT, None)
    assert (doubtful.time, doubtful.message) == (MOMENT.replace(microsecond=122456), "which month?")


def test_one_event_may_hold_a_whole_traceback():
    (entry,) = read(EXPORTS["aws"](["\n".join(WRITTEN["plain"]) + "\n"]))
    assert (entry.message, entry.traceback) == ("refund failed thread_id=t-1", "\n".join(TRACEBACK))


def test_outputs_that_are_interleaved_keep_their_own_tracebacks():
    text = "".join(f"agent-1 | {line}\nagent-2 | {NEXT}\n" for line in WRITTEN["plain"])
    found = read(text)
    assert [(e.thread_id, e.fields) for e in found if e.traceback] == [
        ("t-1", {"service": "agent-1"})
    ]
    assert len(found) == 1 + len(WRITTEN["plain"])


def test_a_long_line_that_the_runtime_cut_is_put_together():
    line = json.dumps(STRUCTURED | {"msg": "x" * 20_000})
    start, end = line[:16384], line[16384:]
    cut = docker(0, start).replace('\\n","stream', '","stream')
    for text in (
        f"{cut}\n{docker(1, NEXT, 'stdout')}\n{docker(2, end)}\n",
        f"{stamp(0)} stderr P {start}\n{stamp(1)} stdout F {NEXT}\n{stamp(2)} stderr F {end}\n",
    ):
        assert {e.thread_id: len(e.message) for e in read(text)} == {"t-1": 20_000, "t-2": 18}


@pytest.mark.parametrize(
    "foreign",
    [
        [
            'INFO:     10.0.0.9:50123 - "GET /r HTTP/1.1" 500',
            "ERROR:    Exception in ASGI application",
        ],
        ["ERROR:asyncio:Task exception was never retrieved", "future: <Task finished>"],
        ["Exception in thread Thread-2 (report):"],
        ['10.0.0.9 - - [04/Mar/2026:09:14:03 +0000] "GET /r HTTP/1.1" 500 12'],
    ],
)
@pytest.mark.parametrize("export", ["bare", "compose", "docker's json-file", "aws"])
def test_another_requests_crash_does_not_join_a_threads_line(foreign, export):
    ours = "2026-03-04 09:14:02,120 INFO shop: sent thread_id=t-1"
    first, *others = read(EXPORTS[export]([ours, *foreign, *TRACEBACK]))
    assert (first.message, first.traceback) == ("sent thread_id=t-1", "")
    assert others
    assert not any(getattr(other, "thread_id", "") for other in others)


def test_a_damaged_wrapper_is_reported_and_not_taken_for_part_of_a_traceback():
    first, *rest = (docker(*line) for line in enumerate(WRITTEN["plain"][:4]))
    failed, damaged = read("\n".join([first, "  ", *rest, docker(5, NEXT)[:-1]]))
    assert failed.traceback == "\n".join(TRACEBACK[:3])
    assert (damaged.number, "not valid JSON" in damaged.reason) == (6, True)


def test_a_second_traceback_that_nothing_announced_is_reported_apart():
    failed, stray = read(EXPORTS["bare"]([*WRITTEN["plain"], *TRACEBACK[:4]]))
    assert failed.traceback == "\n".join(TRACEBACK)
    assert stray == BadLine(12, "it begins a traceback that belongs to no line with a time")


@pytest.mark.parametrize(
    "record",
    [
        {"message": "2026-05-01 10:00 is booked"},
        {"message": '{"order": 7}'},
        {"level": "info", "message": "ERROR: said the bank"},
        {"level": "info", "message": '{"level": "error", "message": "said the bank"}'},
        {"level": "info", "message": f"{AT} ERROR said a child process", "thread_id": "t-1"},
    ],
)
def test_a_message_that_only_looks_like_a_line_stays_whole(record):
    before, entry = read(jsonl({"message": "before"}, record))
    assert (before.message, entry.message) == ("before", record["message"])
    assert (entry.time, entry.level) == (
        MOMENT.replace(microsecond=0),
        20 if "level" in record else 0,
    )


def test_further_lines_of_a_message_are_not_taken_for_records():
    more = ["name | total", "Ann  | 12", "expires 2026-05-01 10:00:00", "  INFO indented"]
    (entry,) = read(EXPORTS["bare"]([f"{AT} INFO report", *more]))
    assert entry.message.splitlines() == ["report", *more]


@pytest.mark.parametrize(
    "line",
    ["shop.pay {} WARNING stale", "shop.pay - {} - WARNING - stale", "WARNING:shop.pay:{} stale"],
)
def test_a_loggers_name_may_stand_before_the_time(line):
    (entry,) = read(line.format("2026-03-04 09:14:02,120"))
    assert (entry.time, entry.level, entry.logger, entry.message) == (
        MOMENT,
        30,
        "shop.pay",
        "stale",
    )


@pytest.mark.parametrize(
    ("record", "level"),
    [
        ({"level": 30, "time": millis(0), "msg": "pino"}, 20),
        ({"level": 50, "time": millis(0), "message": "pino with messageKey"}, 40),
        ({"level": 40, "msg": "pino with isoTime"}, 30),
        ({"level": 30, "message": "logging"}, 30),
        ({"levelno": 30, "msg": "logging"}, 30),
    ],
)
def test_a_levels_number_is_read_as_its_library_meant_it(record, level):
    assert read(jsonl(record))[0].level == level


P = structlog.processors


@pytest.mark.parametrize(
    "renderers",
    [
        [P.format_exc_info, P.KeyValueRenderer()],
        [P.format_exc_info, P.LogfmtRenderer()],
        [P.dict_tracebacks, P.JSONRenderer()],
        [structlog.dev.ConsoleRenderer()],
    ],
    ids=["key-value", "logfmt", "json", "console"],
)
def test_what_structlog_writes_is_read(renderers):
    processors = [P.add_log_level, P.TimeStamper("iso"), *renderers]
    log = structlog.wrap_logger(structlog.PrintLogger(file := io.StringIO()), processors)
    log = log.bind(thread_id="t-1", order={"note": "a level=debug", "password": "planted"})
    log.warning('it\'s "stale" here', when=MOMENT)
    try:
        raise KeyError("rate")
    except KeyError:
        log.exception("refund failed")
    stale, failed = read(file.getvalue())
    assert (stale.level, stale.thread_id, failed.level, failed.thread_id) == (30, "t-1", 40, "t-1")
    assert stale.message.startswith('it\'s "stale" here')
    assert "Traceback (most recent" in failed.traceback.splitlines()[0]
    assert failed.traceback.splitlines()[-1] == "KeyError: 'rate'"
    assert "planted" not in repr(stale)


def test_a_thread_id_that_is_a_uuid_object_is_read():
    key = "0b0c1f9e-8c3c-40dd-8f3a-5b0c1f9e8c3c"
    text = (
        f"timestamp='{AT}' event='a' thread_id=UUID('{key}')\n{AT} INFO b thread_id=UUID('{key}')"
    )
    assert [entry.thread_id for entry in read(text)] == [key, key]


def test_logurus_serialised_traceback_is_read():
    record = {
        "exception": {"type": "NoRate", "value": "for GBP", "traceback": True},
        "extra": {"thread_id": "t-1"},
        "level": {"name": "ERROR", "no": 40},
        "line": 7,
        "message": "refund failed",
        "name": "shop",
        "time": {"repr": str(MOMENT), "timestamp": MOMENT.timestamp()},
    }
    text = "\n".join(
        ["2026-03-04 09:14:02.120 | ERROR | shop:pay:7 - refund failed", *TRACEBACK, ""]
    )
    line = json.dumps({"text": text, "record": record})
    for export in ("bare", "docker's json-file"):
        (entry,) = read(EXPORTS[export]([line]))
        assert (entry.time, entry.level, entry.message) == (MOMENT, 40, "refund failed")
        assert (entry.traceback, entry.fields["line"]) == ("\n".join(TRACEBACK), 7)


NAMES = st.sampled_from(["time", "log", "message", "wrapper", "level", "events", "stream", "field"])
TEXTS = st.sampled_from([AT, "", "ERROR: x", NEXT, docker(0, NEXT), f"{AT} {{", *TRACEBACK[:4]])
VALUES = st.recursive(
    TEXTS | st.sampled_from([None, 30, millis(0)]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
)


@pytest.mark.slow
@given(st.lists(VALUES, max_size=4), st.sampled_from(list(EXPORTS)))
def test_any_nesting_gives_only_entries_and_bad_lines(values, export):
    lines = [value if isinstance(value, str) else json.dumps(value) for value in values]
    assert all(isinstance(found, LogEntry | BadLine) for found in read(EXPORTS[export](lines)))
