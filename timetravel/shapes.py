"""The shapes of replies, for the OpenAPI document. A test checks real replies against them."""

from typing import Any

from drf_spectacular.utils import OpenApiParameter

from timetravel.models import Review, Run, Source, Thread

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
WHOLE: Schema = {"type": "integer"}
FLAG: Schema = {"type": "boolean"}
TIME: Schema = {"type": "string", "format": "date-time"}
ANY: Schema = {"nullable": True}
MAP: Schema = {"type": "object", "additionalProperties": ANY}


def maybe(schema: Schema) -> Schema:
    return schema | {"nullable": True}


def many(schema: Schema) -> Schema:
    return {"type": "array", "items": schema}


def one_of(values: Any) -> Schema:
    return TEXT | {"enum": list(values)}


def record(**fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields)}


def page_of(schema: Schema) -> Schema:
    return record(results=many(schema), next=maybe(TEXT))


PAGING = [
    OpenApiParameter("limit", int, description="Up to 1,000; 100 by default."),
    OpenApiParameter("cursor", str, description="Follow `next` rather than set this."),
]
ERROR = record(detail=TEXT)
REFUSALS = {400: ERROR, 409: ERROR}
PLACE = record(checkpoint_id=maybe(TEXT), ns=TEXT)
COMPLAINT = record(reference=TEXT, resolved=FLAG)
NOTE = record(id=WHOLE, text=TEXT, author=TEXT, time=TIME, **PLACE["properties"])
FINDING = record(
    kind=TEXT,
    title=TEXT,
    detail=TEXT,
    serious=FLAG,
    error=maybe(TEXT),
    others=WHOLE,
    **PLACE["properties"],
)
THREAD = record(
    id=WHOLE,
    thread_id=TEXT,
    source=TEXT,
    status=one_of(Thread.STATUSES),
    head=maybe(TEXT),
    next=many(TEXT),
    stalled=FLAG,
    deleted=FLAG,
    metadata=MAP,
    complaint=maybe(COMPLAINT),
    checkpoints=WHOLE,
    updated_at=TIME,
)
CHECKPOINT = record(
    id=TEXT,
    ns=TEXT,
    parent_id=maybe(TEXT),
    step=maybe(WHOLE),
    source=maybe(TEXT),
    time=maybe(TIME),
    nodes=many(TEXT),
    next=many(TEXT),
    changed=many(TEXT),
    deleted=FLAG,
)
TASK = record(
    id=maybe(TEXT),
    name=maybe(TEXT),
    kind=TEXT,
    finished=FLAG,
    error=maybe(TEXT),
    writes=many(record(channel=TEXT, value=ANY)),
)
STATE = record(
    checkpoint_id=TEXT,
    ns=TEXT,
    values=MAP,
    types=MAP,
    next=many(TEXT),
    metadata=MAP,
    tasks=many(TASK),
)
DIFF = record(changed_fields=many(TEXT), changes=many(MAP))
REVIEW = record(
    id=WHOLE,
    thread_id=TEXT,
    thread=WHOLE,
    source=TEXT,
    kind=one_of(Review.Kind.values),
    value=ANY,
    response_schema=ANY,
    title=TEXT,
    node=TEXT,
    ns=TEXT,
    checkpoint_id=TEXT,
    status=one_of(Review.Status.values),
    closure=maybe(TEXT),
    asked_at=TIME,
)
RUN = record(
    id=WHOLE,
    kind=one_of(Run.Kind.values),
    status=one_of(Run.Status.values),
    error=maybe(TEXT),
    traceback=maybe(TEXT),
    thread=WHOLE,
    review=maybe(WHOLE),
    graph=TEXT,
    result=MAP,
    created_at=TIME,
    started_at=maybe(TIME),
    finished_at=maybe(TIME),
    overdue=FLAG,
)
ACCEPTED = record(run=maybe(record(id=WHOLE)))
ENTRY = record(
    seq=WHOLE,
    at=TIME,
    event=TEXT,
    actor=TEXT,
    thread=maybe(WHOLE),
    review=maybe(WHOLE),
    run=maybe(WHOLE),
    details=maybe(MAP),
    previous=TEXT,
    hash=TEXT,
)
SOURCE = record(
    id=WHOLE,
    name=TEXT,
    kind=one_of(Source.Kind.values),
    paused=FLAG,
    synced_at=maybe(TIME),
    threads=WHOLE,
    checkpoints=WHOLE,
    unreadable=WHOLE,
)
GRAPH = record(
    name=TEXT,
    state=TEXT,
    error=maybe(TEXT),
    levels=MAP,
    code=maybe(MAP),
    stale=FLAG,
    changed_files=many(TEXT),
    reloading=FLAG,
    reload_error=maybe(TEXT),
)
