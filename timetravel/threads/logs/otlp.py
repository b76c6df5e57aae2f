"""OpenTelemetry's log export, as protobuf or JSON."""

import base64
import json
from collections.abc import Iterable, Iterator
from typing import Any

from django.utils import timezone
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import (
    ExportLogsServiceRequest,
    ExportLogsServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from timetravel.errors import Invalid

from .entries import LEVELS
from .fields import part_of
from .storage import StoreResult

PROTOBUF, JSON = "application/x-protobuf", "application/json"
_SEVERITIES = ("TRACE", *LEVELS)  # each covers four of OTLP's numbers
_OWN_PARTS = ("time", "level", "message", "logger")


def read_export(data: bytes, media_type: str) -> Iterator[dict[str, Any]]:
    """Each log record in the shape of a JSON line."""
    export = ExportLogsServiceRequest()
    try:
        if media_type == PROTOBUF:
            export.ParseFromString(data)
        else:
            body = json.loads(data, object_hook=_with_base64_ids)
            if not isinstance(body, dict) or (
                body and not body.keys() & {"resourceLogs", "resource_logs"}
            ):
                raise ValueError
            json_format.ParseDict(body, export, ignore_unknown_fields=True)
    except (DecodeError, json_format.ParseError, ValueError, TypeError, RecursionError):
        raise Invalid(f"The body is not an OTLP log export in {media_type}.") from None
    for resource in export.resource_logs:
        shared = _attributes(resource.resource.attributes)
        for scope in resource.scope_logs:
            for record in scope.log_records:
                yield _line(record, scope.scope.name, shared)


def write_reply(stored: StoreResult, media_type: str) -> bytes:
    reply = ExportLogsServiceResponse()
    if stored.bad:
        first = stored.bad_lines[0]
        reply.partial_success.rejected_log_records = stored.bad
        reply.partial_success.error_message = f"Record {first.number}: {first.reason}."
    if media_type == PROTOBUF:
        return reply.SerializeToString()
    return json_format.MessageToJson(reply).encode()


def _with_base64_ids(part: dict[str, Any]) -> dict[str, Any]:
    """Convert the two IDs that OTLP writes in hex, where protobuf's own JSON has base64."""
    for name in part.keys() & {"traceId", "spanId"}:
        if len(part[name] or "") in (16, 32):
            part[name] = base64.b64encode(bytes.fromhex(part[name])).decode()
    return part


def _line(record: LogRecord, scope: str, shared: dict[str, Any]) -> dict[str, Any]:
    body = _value(record.body)
    line = shared | _attributes(record.attributes)
    # An attribute that is named "time" or "level" must not pass for the record's own.
    line = {_aside(name): value for name, value in line.items()}
    line |= body if isinstance(body, dict) else {"message": body or record.event_name or None}
    time = record.time_unix_nano or record.observed_time_unix_nano
    number = record.severity_number
    own = {
        "timestamp": time or (None if "timestamp" in line else timezone.now().isoformat()),
        "level": _SEVERITIES[(number - 1) // 4] if 1 <= number <= 24 else record.severity_text,
        "logger": scope,
        "trace_id": any(record.trace_id) and record.trace_id.hex(),
        "span_id": any(record.span_id) and record.span_id.hex(),
    }
    if time % 1000:  # the archive keeps microseconds, in which two records could look like one
        line.setdefault("log.record.uid", str(time))
    return line | {name: value for name, value in own.items() if value}


def _aside(name: str) -> str:
    return f"attributes.{name}" if (found := part_of(name)) and found[0] in _OWN_PARTS else name


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {p.key: _value(p.value) for p in pairs if not p.key.startswith("telemetry.")}


def _value(value: AnyValue) -> Any:
    match kind := value.WhichOneof("value"):
        case None:
            return None
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case "array_value":
            return list(map(_value, value.array_value.values))
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
    return getattr(value, kind)
