"""Branches side by side."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.masking import masked
from timetravel.experiments.comparing import Column, Comparison, choose_branches
from timetravel.experiments.queries import experiment_of, experiments_for
from timetravel.formats.values import plain

from . import shapes
from .base import View
from .shapes import MAP, TEXT, WHOLE, many, maybe, record
from .threads import show_place

BRANCH = record(
    name=TEXT,
    experiment=maybe(WHOLE),
    thread=WHOLE,
    checkpoint_id=TEXT,
    status=TEXT,
    outcome=WHOLE,
    path=many(TEXT),
    tokens=maybe(record(input=WHOLE, output=WHOLE)),
    seconds={"type": "number"},
    values=MAP,
)
COMPARISON = record(parting=shapes.PLACE, changed_fields=many(TEXT), branches=many(BRANCH))


class Chosen(serializers.Serializer[Any]):
    experiment = serializers.ListField(
        child=serializers.IntegerField(min_value=0, max_value=2**62), default=list, max_length=100
    )
    checkpoint_id = serializers.ListField(
        child=serializers.CharField(),
        default=list,
        help_text="Where each of the thread's own branches ends. By default, the original.",
    )


def _show(column: Column, names: list[str]) -> dict[str, Any]:
    branch, tokens = column.branch, column.tokens
    values = {name: branch.state.values[name] for name in names if name in branch.state.values}
    return {
        "name": branch.name,
        "experiment": branch.experiment and branch.experiment.pk,
        "thread": branch.thread.pk,
        "checkpoint_id": branch.tip and branch.tip.checkpoint_id,
        "status": branch.status,
        "outcome": column.outcome,
        "path": column.path,
        "tokens": {"input": tokens.input, "output": tokens.output} if tokens.replies else None,
        "seconds": column.time.seconds,
        "values": plain(masked(values, branch.thread.source)),
    }


class Compare(View):
    @extend_schema(parameters=[Chosen], responses={200: COMPARISON, 400: shapes.ERROR})
    def get(self, request: Request, id: int) -> Response:
        """Branches since they parted. `values` has the final fields that are not alike in all."""
        thread, chosen = self.thread(id), self.read(Chosen, request.query_params)
        thread = own.real_thread if (own := experiment_of(thread)) else thread
        experiments = [experiments_for(self.actor).get(pk=key) for key in chosen["experiment"]]
        found = Comparison(choose_branches(thread, chosen["checkpoint_id"], experiments, True))
        return Response(
            {
                "parting": show_place(found.parting.key if found.parting else None),
                "changed_fields": found.differing,
                "branches": [_show(column, found.differing) for column in found.columns],
            }
        )
