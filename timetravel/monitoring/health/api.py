from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel import conf
from timetravel.accounts.masking import masked_text
from timetravel.accounts.permissions import Permission
from timetravel.api import View
from timetravel.conf import THRESHOLDS, WINDOWS
from timetravel.errors import Invalid
from timetravel.formats import measures
from timetravel.shapes import ERROR, TEXT, WHOLE, Schema, many, maybe, one_of, record
from timetravel.sources.push import receive_readings

from .figures import largest_threads
from .overview import crossings, figures_for
from .thresholds import ThresholdState, check_thresholds

_NUMBER: Schema = {"type": "number"}
_NAME = one_of(THRESHOLDS)
_FIGURE = record(
    name=_NAME,
    title=TEXT,
    state=one_of(state.value for state in ThresholdState),
    value=maybe(_NUMBER),
    threshold=maybe(_NUMBER),
    detail=TEXT,
)
_HEALTH = record(
    figures=many(_FIGURE),
    crossed=many(record(source=TEXT, name=_NAME)),
    nodes=many(
        record(name=TEXT, steps=WHOLE, errors=WHOLE, p50=maybe(_NUMBER), p95=maybe(_NUMBER))
    ),
    largest_threads=many(record(id=WHOLE, source=TEXT, bytes=WHOLE, checkpoints=WHOLE)),
)
_TALLY = record(seconds=_NUMBER, bins=many(many(WHOLE)))
_READINGS = {"type": "object", "properties": dict.fromkeys(measures.SAVER_MEASURES, _TALLY)}


class Health(View):
    @extend_schema(
        parameters=[OpenApiParameter("source", str), OpenApiParameter("window", str, enum=WINDOWS)],
        responses={200: _HEALTH, 400: ERROR, 404: ERROR},
    )
    def get(self, request: Request) -> Response:
        """The health page's figures, each in the unit of its `[health]` setting."""
        source, window = (request.query_params.get(name, "") for name in ("source", "window"))
        figures, config = figures_for(self.actor, source=source, window=window), conf.current()
        judged = [
            {name: getattr(verdict, name) for name in ("name", "title", "state", "value", "detail")}
            | {"threshold": getattr(config.health, verdict.name) or None}
            for verdict in check_thresholds(figures)
        ]
        crossed = [{"source": s.name, "name": verdict.name} for s, verdict in crossings(figures)]
        nodes = [
            {"name": masked_text(node.name), "steps": node.time.count, "errors": node.errors}
            | {f"p{rank}": node.time.quantile(rank) for rank in (50, 95)}
            for node in figures.nodes
        ]
        threads = [
            {"id": count.pk, "source": count.thread.source.name, "bytes": count.size}
            | {"checkpoints": count.thread.checkpoint_count}
            for count in largest_threads(figures.sources)
        ]
        return Response(
            {"figures": judged, "crossed": crossed, "nodes": nodes, "largest_threads": threads}
        )


class Measures(View):
    needs = Permission.PUSH

    @extend_schema(
        request={"application/json": record(source=TEXT, measures=_READINGS)},
        responses={200: record(calls=WHOLE), 400: ERROR},
    )
    def post(self, request: Request) -> Response:
        """Add what a mirror measured of its saver since it last reported.

        `bins` are pairs of a position and a count. Position 10a + b holds durations below
        10^(a - 4) seconds times the b-th, from 0, of 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6 and 8.
        """
        body = request.data
        if not isinstance(body, dict) or not isinstance(body.get("source"), str):
            raise Invalid("The body must be a JSON object that names a source.", field="source")
        readings = measures.load(body.get("measures"))
        receive_readings(actor=self.actor, source=body["source"], readings=readings)
        return Response({"calls": sum(tally.count for tally in readings.values())})
