"""Retention, legal holds and erasure."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel import conf, shapes
from timetravel.accounts.masking import masked_text
from timetravel.accounts.permissions import Permission, require, visible
from timetravel.api import View
from timetravel.errors import Conflict, Invalid
from timetravel.models import Source, Thread
from timetravel.models.retention import Hold, Round
from timetravel.serializers import BodySerializer
from timetravel.shapes import FLAG, MAP, TEXT, TIME, WHOLE, many, maybe, one_of, record

from . import compaction, holds, rounds
from .erasure import erase, foreseen, waiting_deletions
from .targets import BusinessKey, Target, target_of

TALLY = record(
    source=TEXT,
    action=one_of(["thin", "trim", "delete"]),
    **dict.fromkeys(["threads", "checkpoints", "writes", "bytes"], WHOLE),
    spared={"type": "object", "additionalProperties": WHOLE},
    error=TEXT,
)
STANDING = record(
    on=FLAG,
    settings=MAP,
    archive_bytes=WHOLE,
    compaction_due=FLAG,
    last_round=maybe(record(time=TIME, results=many(TALLY))),
    waiting_deletions=many(record(source=TEXT, threads=many(WHOLE), reason=TEXT)),
)
ROUND = record(dry_run=FLAG, more=FLAG, results=many(TALLY))
COMPACTION = one_of(name.lower() for name in compaction.Compacted.__members__)
HOLD = record(id=WHOLE, thread=WHOLE, thread_id=TEXT, source=TEXT, reason=TEXT, by=TEXT, time=TIME)
ERASURE = record(
    dry_run=FLAG,
    threads=many(WHOLE),
    **dict.fromkeys(["experiments", "log_lines", "audit_entries", "left_in_store"], WHOLE),
    refused=many(record(thread=WHOLE, reason=TEXT)),
    compaction=maybe(TEXT),
    preview=TEXT,
)


class RoundBody(BodySerializer):
    dry_run = serializers.BooleanField()
    limit = serializers.IntegerField(default=rounds.BATCH, min_value=1, max_value=10_000)


class CompactionBody(BodySerializer):
    rewrite = serializers.BooleanField(help_text="On Postgres, use VACUUM FULL, which locks.")


class ReasonBody(BodySerializer):
    reason = serializers.CharField(default="", allow_blank=True)


class ErasureBody(ReasonBody):
    dry_run = serializers.BooleanField()
    in_store = serializers.BooleanField(
        default=False, help_text="Also delete in the application's store, ending the conversation."
    )
    preview = serializers.CharField(
        default="", help_text="From a dry run's reply. Only what that listed is erased."
    )


class KeyErasureBody(ErasureBody):
    key = serializers.CharField(help_text="NAME=VALUE")
    source_name = serializers.CharField(required=False)


def _show_hold(hold: Hold) -> dict[str, Any]:
    thread = hold.thread
    shown = {"id": hold.pk, "thread": thread.pk, "thread_id": thread.thread_id}
    shown |= {"source": thread.source.name, "reason": masked_text(hold.reason, thread.source)}
    return shown | {"by": hold.actor_name, "time": hold.placed_at}


class _Administering(View):
    needs = Permission.ADMINISTER


class Standing(_Administering):
    @extend_schema(responses={200: STANDING})
    def get(self, request: Request) -> Response:
        """The settings, the archive's size, and what the last round did."""
        require(self.actor, Permission.ADMINISTER)
        settings, last = conf.current().retention, rounds.last_round()
        return Response(
            {
                "on": settings.on,
                "settings": settings.model_dump(),
                "archive_bytes": compaction.archive_size(),
                "compaction_due": compaction.is_due(),
                "last_round": last and _show_round(last),
                "waiting_deletions": [
                    {"source": each.source.name, "threads": each.threads, "reason": each.reason}
                    for each in waiting_deletions(self.actor)
                ],
            }
        )


def _show_round(last: Round) -> dict[str, Any]:
    return {"time": last.finished_at, "results": last.report["tallies"]}


class Rounds(_Administering):
    @extend_schema(request=RoundBody, responses={200: ROUND, 400: shapes.ERROR})
    def post(self, request: Request) -> Response:
        """Apply retention to at most `limit` threads. `more` says that others are due too."""
        require(self.actor, Permission.ADMINISTER)
        report = rounds.apply_retention(actor=self.actor, **self.read(RoundBody, request.data))
        results = [tally.dump() for tally in report.tallies]
        return Response({"dry_run": report.dry_run, "more": report.more, "results": results})


class Compactions(_Administering):
    @extend_schema(
        request=CompactionBody,
        responses={200: record(result=COMPACTION, archive_bytes=WHOLE), 409: shapes.ERROR},
    )
    def post(self, request: Request) -> Response:
        """Free the space of what was removed."""
        require(self.actor, Permission.ADMINISTER)
        result = compaction.compact_now(actor=self.actor, **self.read(CompactionBody, request.data))
        return Response({"result": result.name.lower(), "archive_bytes": compaction.archive_size()})


class Holds(View):
    needs = Permission.HOLD

    @extend_schema(parameters=shapes.PAGING, responses={200: shapes.page_of(HOLD)})
    def get(self, request: Request) -> Response:
        """The legal holds, newest first."""
        return self.page(holds.holds_of(self.actor), _show_hold, "-id")


class ThreadHolds(View):
    needs = Permission.HOLD

    @extend_schema(request=ReasonBody, responses={201: HOLD, 400: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Place a legal hold. The same reason again returns the same hold."""
        thread, body = self.thread(id), self.read(ReasonBody, request.data)
        return Response(_show_hold(holds.place_hold(actor=self.actor, thread=thread, **body)), 201)


class Lifting(View):
    needs = Permission.HOLD

    @extend_schema(request=ReasonBody, responses={204: None, 409: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Lift a legal hold."""
        hold = holds.holds_of(self.actor).get(pk=id)
        holds.lift_hold(actor=self.actor, hold=hold, **self.read(ReasonBody, request.data))
        return Response(status=204)


class _Erasing(_Administering):
    def erase(self, target: Target, body: dict[str, Any]) -> dict[str, Any]:
        target = target.as_previewed(body["preview"])
        if body["dry_run"]:
            result = foreseen(target, in_store=body["in_store"])
        else:
            result = erase(
                actor=self.actor, target=target, reason=body["reason"], in_store=body["in_store"]
            )
        counts = ("experiments", "log_lines", "audit_entries", "left_in_store")
        return {name: getattr(result, name) for name in counts} | {
            "dry_run": body["dry_run"],
            "preview": result.preview,
            "threads": result.threads,
            "refused": [{"thread": thread.pk, "reason": why} for thread, why in result.refused],
            "compaction": result.compacted and result.compacted.name.lower(),
        }


class ThreadErasure(_Erasing):
    @extend_schema(request=ErasureBody, responses={200: ERASURE, 409: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Erase a thread, and its copies in other sources. This cannot be undone."""
        require(self.actor, Permission.ADMINISTER, self.thread(id).source)
        body = self.read(ErasureBody, request.data)
        reply = self.erase(target_of(self.actor, Thread.objects.filter(pk=id)), body)
        if reply["refused"] and not (reply["threads"] or body["dry_run"]):
            raise Conflict(reply["refused"][0]["reason"])
        return Response(reply)


class KeyErasure(_Erasing):
    @extend_schema(request=KeyErasureBody, responses={200: ERASURE, 400: shapes.ERROR})
    def post(self, request: Request) -> Response:
        """Erase all threads and log lines of a business key. Check `refused` in the reply."""
        body = self.read(KeyErasureBody, request.data)
        key, source = BusinessKey.parse(body["key"]), None
        if name := body.get("source_name"):
            sources = visible(self.actor, Source.objects.all(), "pk", Permission.ADMINISTER)
            if (source := next((each for each in sources if each.name == name), None)) is None:
                raise Invalid(f"No source is named {name!r}.", field="source_name")
        return Response(self.erase(target_of(self.actor, key, source), body))
