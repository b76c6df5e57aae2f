"""Real senders, and a real dashboard on loopback."""

import logging
import subprocess
import sys
import time

import pytest
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.logs import SeverityNumber
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

from tests.support import bank
from tests.support.dashboards import wait_for
from tests.threads.logs.lines import log, talkative
from timetravel.client import LogHandler, log_context, push
from timetravel.models import LogLine, Thread

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture
def attach():
    """On the root logger, where the handler also hears its own warnings."""
    handlers = []

    def add(**options):
        handlers.append(LogHandler(**options))
        logging.root.addHandler(handlers[-1])
        return handlers[-1]

    yield add
    for handler in handlers:
        logging.root.removeHandler(handler)


def stored(to):
    return LogLine.objects.filter(source_name=to["source"]).order_by("pk")


def messages(to):
    return [line.message for line in stored(to)]


def linked(server, app, to):
    push(app.saver, **to)
    thread = Thread.objects.get(source__name=to["source"])
    return server.api(f"threads/{thread.pk}/logs/")[1]["results"]


def test_the_handler_stamps_and_sends_what_nodes_log(server, app, to, attach):
    handler = attach(**to)
    app.start(talkative)
    handler.flush(60)
    found = linked(server, app, to)
    assert [(line["message"], line["node"], line["link"], line["ns"][:5]) for line in found] == [
        ("in quote", "quote", "exact", ""),
        ("in check", "check", "exact", "inner"),
        ("in pay", "pay", "exact", ""),
    ]


def test_awkward_records_arrive_and_raise_nothing(to):
    class Unprintable:
        def __str__(self):
            logger.warning("from inside __str__")
            raise ValueError

    logger, loop = logging.Logger("awkward"), []
    logger.addHandler(handler := LogHandler(**to))
    loop.append(loop)
    logger.warning("%d items", "no")
    logger.warning("x" * 3_000_000, extra={"a": Unprintable(), "b": loop, "c": float("nan")})
    logger.error("failed", exc_info=KeyError("card"), extra={"api_key": "planted"})
    logger.warning({"event": "from structlog", "days": 3})
    handler.flush(60)
    unfit, large, failed, structured = stored(to)
    assert unfit.message == "%d items (its arguments do not fit)"
    assert "2,900,000 characters cut" in large.message
    assert (large.fields["a"], large.fields["c"]) == ("<unprintable Unprintable>", "nan")
    assert (failed.traceback, failed.fields) == ("KeyError: 'card'", {"api_key": "*" * 10})
    assert (structured.message, structured.fields) == ("from structlog", {"days": 3})


def test_a_dashboard_that_hangs_blocks_nobody_and_costs_only_the_oldest_lines(gateway, to, attach):
    handler = attach(**gateway.to, max_bytes=10_000)
    gateway.responsive.clear()
    log.warning("first")
    wait_for(lambda: gateway.requests)
    for number in range(1000):
        log.warning("%d", number)
    assert 950 < handler.dropped < 1000
    gateway.responsive.set()
    handler.flush(60)
    assert messages(to) == ["first", *map(str, range(handler.dropped, 1000))]


@pytest.mark.parametrize("mode", ["down", "forgetful", "moved", "alien"])
def test_lines_arrive_once_after_a_failure_and_its_warning_is_not_sent(
    gateway, to, attach, caplog, mode
):
    handler, gateway.mode = attach(**gateway.to), mode
    log.warning("same")
    log.warning("same")
    handler.flush(60)
    gateway.mode = "up"
    wait_for(lambda: handler.flush(60) or messages(to))
    assert messages(to) == ["same", "same"]
    assert set(gateway.requests) == {"/api/v1/logs/"}
    assert caplog.text.count("keeps trying") == 1
    assert to["token"] not in caplog.text


def test_what_is_waiting_is_sent_at_exit(to):
    script = (
        "import logging, sys; from timetravel.client import LogHandler\n"
        "logging.root.addHandler(LogHandler(sys.argv[1], input(), source=sys.argv[2]))\n"
        "logging.root.setLevel('DEBUG')\n"
        "logging.warning({'django', 'langgraph', 'langchain_core'} & set(sys.modules) or 'goodbye')"
    )
    command = [sys.executable, "-c", script, to["url"], to["source"]]
    subprocess.run(command, input=to["token"], text=True, check=True, timeout=120)
    assert messages(to) == ["goodbye"]


def test_lines_that_never_arrive_are_counted_on_standard_error(gateway, attach, capsys):
    handler, gateway.mode = attach(**gateway.to), "down"
    log.warning("lost")
    handler.flush(60)
    handler.close()
    assert "1 of this process's log lines did not reach" in capsys.readouterr().err
    gateway.mode = "up"
    handler.flush(60)


@pytest.mark.parametrize("compression", [Compression.NoCompression, Compression.Gzip])
def test_the_opentelemetry_exporter_delivers_lines_that_link(server, app, to, compression):
    exporter = OTLPLogExporter(
        endpoint=f"{server.url}/api/v1/otlp/v1/logs",
        headers={"Authorization": f"Bearer {server.token}"},
        compression=compression,
    )
    provider = LoggerProvider()
    provider.add_log_record_processor(BatchLogRecordProcessor(exporter))

    def node(state):
        provider.get_logger("shop").emit(
            timestamp=time.time_ns(),
            severity_number=SeverityNumber.ERROR,
            body="no card",
            attributes=log_context() | {"exception.stacktrace": "KeyError"},
        )

    app.start(bank.line(pay=node).compile(), f"otlp-{compression.value}")
    provider.shutdown()
    (line,) = linked(server, app, to)
    assert (line["message"], line["level"], line["link"]) == ("no card", "ERROR", "exact")
    assert (line["logger"], line["node"], line["traceback"]) == ("shop", "pay", "KeyError")
