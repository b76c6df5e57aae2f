"""The filters of the list of experiments, for the page and the API."""

from typing import Any

import django_filters
from django import forms
from drf_spectacular.utils import extend_schema_field

from timetravel.models.experiments import ExperimentQuerySet


@extend_schema_field(int)
class _KeyFilter(django_filters.Filter):
    field_class = forms.IntegerField


class ExperimentFilter(django_filters.FilterSet):
    thread = _KeyFilter(
        "root", min_value=0, max_value=2**62, help_text="The `id` of the real thread."
    )
    batch = django_filters.CharFilter()
    mine = django_filters.CharFilter(
        method="started_by_caller", help_text="With any value: only those that you started."
    )

    def started_by_caller(self, found: ExperimentQuerySet, *_: Any) -> ExperimentQuerySet:
        request: Any = self.request  # a page's, or the API's
        actor = getattr(request, "actor", None) or request.auth
        return found.filter(actor=actor.key)
