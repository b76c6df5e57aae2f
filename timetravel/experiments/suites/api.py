"""Regression suites: their cases, their runs, and the files that they export to."""

from typing import Any

from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel import shapes
from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission
from timetravel.api import View
from timetravel.archive.queries import listed_sources
from timetravel.errors import Invalid
from timetravel.runner.protocol.cases import EXPECTATIONS, FAULTS, RESULTS, Definition
from timetravel.serializers import BodySerializer
from timetravel.threads.api import ThreadFilter
from timetravel.threads.search import Search, search_threads

from . import actions, queries
from . import serializers as replies
from .actions import STARTS, build_suite
from .files import export_suite
from .reports import junit
from .runs import cancel_run, start_run


def _entries(kinds: dict[str, Any]) -> serializers.ListField:
    forms = (f"{kind} ({', '.join(keys)})" if keys else kind for kind, (keys, _) in kinds.items())
    return serializers.ListField(
        child=serializers.DictField(),
        required=False,
        help_text=f"Each has a `kind`, and that kind's keys: {', '.join(forms)}.",
    )


class DefinitionBody(BodySerializer):
    faults = _entries(FAULTS)
    results = _entries(RESULTS)
    expectations = _entries(EXPECTATIONS)
    ignore = serializers.ListField(
        child=serializers.CharField(), required=False, help_text="Fields whose drift is no matter."
    )
    reuse_recorded = serializers.BooleanField(
        required=False,
        help_text="Guarded calls take their recorded result, whatever the arguments.",
    )
    timeout = serializers.FloatField(required=False, help_text="In seconds.")
    step_limit = serializers.IntegerField(required=False)


class NewCaseBody(DefinitionBody):
    suite = serializers.CharField(help_text="Its name. A new name makes a new suite.")
    name = serializers.CharField()
    checkpoint_id = serializers.CharField(trim_whitespace=False)
    ns = serializers.CharField(required=False, allow_blank=True, trim_whitespace=False)
    graph = serializers.CharField(required=False)


class CaseChangeBody(DefinitionBody):
    name = serializers.CharField(required=False)
    revision = serializers.IntegerField(required=False, help_text="Refuse if it has moved on.")


class StrictThreadFilter(BodySerializer, ThreadFilter):
    pass


class BuildBody(DefinitionBody):
    suite = serializers.CharField(help_text="Its name. A new name makes a new suite.")
    search = serializers.DictField(help_text="The filters of `GET threads/`, with `source`.")
    start = serializers.ChoiceField(list(STARTS), required=False)
    node = serializers.CharField(required=False, help_text="With `start` set to node.")
    limit = serializers.IntegerField(required=False, help_text="The newest 20 by default.")
    graph = serializers.CharField(required=False)


class ExportBody(BodySerializer):
    unmasked = serializers.BooleanField(default=False, help_text="For those who may reveal values.")
    reason = serializers.CharField(default="", help_text="Required with `unmasked`.")


def _arguments(body: dict[str, Any]) -> dict[str, Any]:
    definition = {key: body.pop(key) for key in Definition.__dataclass_fields__ if key in body}
    return body | {"definition": definition}


class _SuiteView(View):
    needs = Permission.EXPERIMENT


class Suites(_SuiteView):
    @extend_schema(
        operation_id="suites_list",
        parameters=shapes.PAGING,
        responses={200: shapes.page_of(replies.SUITE)},
    )
    def get(self, request: Request) -> Response:
        """Suites, by name."""
        return self.page(queries.suites_for(self.actor), replies.show_suite, "name")

    @extend_schema(request=BuildBody, responses={201: replies.BUILT, **shapes.REFUSALS})
    def post(self, request: Request) -> Response:
        """Make a case of each thread that a search finds."""
        body = self.read(BuildBody, request.data)
        wanted = self.read(StrictThreadFilter, body.pop("search"))
        sources = [s for s in listed_sources(self.actor) if wanted.get("source", s.name) == s.name]
        if len(sources) != 1:
            raise Invalid("A suite is of one source: name it as search.source.", field="search")
        search = Search(q, self.actor) if (q := wanted.pop("q", "")) else None
        threads = search_threads(search, actor=self.actor, **wanted)
        built = build_suite(
            actor=self.actor, source=sources[0], threads=threads, **_arguments(body)
        )
        return Response(replies.show_built(built), 201)


class OneSuite(_SuiteView):
    @extend_schema(responses={200: replies.WHOLE_SUITE})
    def get(self, request: Request, id: int) -> Response:
        """A suite, with its cases and its latest runs."""
        suite = queries.suites_for(self.actor).get(pk=id)
        cases = [replies.show_case(case) for case in queries.cases_of(suite).defer("baseline")]
        runs = [replies.show_run(run) for run in suite.runs.order_by("-pk")]
        return Response(replies.show_suite(suite) | {"cases": cases, "runs": runs})

    @extend_schema(responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """Delete a suite, with its cases and reports."""
        actions.delete_suite(actor=self.actor, suite=queries.suites_for(self.actor).get(pk=id))
        return Response(status=204)


class Export(_SuiteView):
    @extend_schema(request=ExportBody, responses={200: shapes.MAP, 400: shapes.ERROR})
    def post(self, request: Request, id: int) -> HttpResponse:
        """The file that `timetravel suite run FILE.json` runs without the archive."""
        suite = queries.suites_for(self.actor).get(pk=id)
        data = export_suite(actor=self.actor, suite=suite, **self.read(ExportBody, request.data))
        return HttpResponse(data, "application/json")


class NewCase(_SuiteView):
    @extend_schema(request=NewCaseBody, responses={201: replies.CASE, **shapes.REFUSALS})
    def post(self, request: Request, id: int) -> Response:
        """Save a checkpoint as a case."""
        thread, body = self.thread(id), _arguments(self.read(NewCaseBody, request.data))
        case = actions.save_case(actor=self.actor, thread=thread, **body)
        return Response(replies.show_case(case), 201)


class OneCase(_SuiteView):
    @extend_schema(responses={200: replies.CASE})
    def get(self, request: Request, id: int) -> Response:
        """A case."""
        return Response(replies.show_case(queries.case_for(self.actor, id)))

    @extend_schema(request=CaseChangeBody, responses={200: replies.CASE, **shapes.REFUSALS})
    def patch(self, request: Request, id: int) -> Response:
        """Change a case. A list that is given replaces the old one."""
        case = queries.case_for(self.actor, id)
        body = _arguments(self.read(CaseChangeBody, request.data))
        return Response(replies.show_case(actions.change_case(actor=self.actor, case=case, **body)))

    @extend_schema(responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """Delete a case, and its results."""
        actions.delete_case(actor=self.actor, case=queries.case_for(self.actor, id))
        return Response(status=204)


class Baseline(_SuiteView):
    @extend_schema(responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """Forget an accepted result, and compare with what the thread recorded again."""
        actions.restore_baseline(actor=self.actor, case=queries.case_for(self.actor, id))
        return Response(status=204)


class NewRun(_SuiteView):
    @extend_schema(request=None, responses={202: replies.RUN, **shapes.REFUSALS})
    def post(self, request: Request, id: int) -> Response:
        """Queue a run against today's code."""
        run = start_run(actor=self.actor, suite=queries.suites_for(self.actor).get(pk=id))
        return Response(replies.show_run(run), 202)


class OneRun(_SuiteView):
    @extend_schema(responses={200: replies.WHOLE_RUN})
    def get(self, request: Request, id: int) -> Response:
        """A run, with how each case went."""
        run = queries.run_for(self.actor, id)
        masks = masks_for(run.suite.source)
        results = [replies.show_result(r, masks) for r in queries.results_of(run).defer("report")]
        return Response(replies.show_run(run) | {"results": results})


class Junit(_SuiteView):
    @extend_schema(responses={(200, "application/xml"): shapes.TEXT, 409: shapes.ERROR})
    def get(self, request: Request, id: int) -> HttpResponse:
        """A run that has ended, as JUnit XML."""
        run = queries.run_for(self.actor, id)
        data = junit(run.suite.name, queries.reports_of(run), masks_for(run.suite.source))
        return HttpResponse(data, "application/xml")


class Cancel(_SuiteView):
    @extend_schema(request=None, responses={204: None, 409: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Stop a run. The case in hand is killed."""
        cancel_run(actor=self.actor, run=queries.run_for(self.actor, id))
        return Response(status=204)


class OneResult(_SuiteView):
    @extend_schema(responses={200: replies.WHOLE_RESULT})
    def get(self, request: Request, id: int) -> Response:
        """One case's drift report."""
        result = queries.result_for(self.actor, id)
        return Response(
            replies.show_report(result, masks_for(self.thread(result.case.thread_id).source))
        )


class Accept(_SuiteView):
    @extend_schema(request=None, responses={204: None, 409: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Make this result what its case is compared with from now on."""
        actions.accept_result(actor=self.actor, result=queries.result_for(self.actor, id))
        return Response(status=204)
