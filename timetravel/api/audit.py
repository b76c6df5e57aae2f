from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.permissions import Permission
from timetravel.audit.chain import details_of, find_entries
from timetravel.audit.events import Event
from timetravel.models import AuditEntry

from . import shapes
from .base import View
from .threads import exact


class AuditFilter(serializers.Serializer[Any]):
    event = serializers.ChoiceField(Event.values, required=False)
    thread_id = exact()


def _show(entry: AuditEntry) -> dict[str, Any]:
    shown = {name: getattr(entry, name) for name in ("seq", "at", "event", "actor")}
    shown |= {name: getattr(entry, f"{name}_key") for name in ("thread", "review", "run")}
    return shown | {"details": details_of(entry), "previous": entry.previous, "hash": entry.hash}


class Audit(View):
    needs = Permission.AUDIT

    @extend_schema(
        parameters=[AuditFilter, *shapes.PAGING], responses={200: shapes.page_of(shapes.ENTRY)}
    )
    def get(self, request: Request) -> Response:
        """The audit trail, newest first."""
        return self.page(
            find_entries(**self.read(AuditFilter, request.query_params)), _show, "-seq"
        )
