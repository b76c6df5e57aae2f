"""The filter of the list of people, for its page and the command."""

from typing import Any

from django import forms
from django.contrib.auth import get_user_model
from django.db.models import QuerySet
from django_filters import Filter, FilterSet


class PeopleFilter(FilterSet):
    name = Filter(
        method="by_name",
        widget=forms.SearchInput({"placeholder": "Name", "aria-label": "Find a person"}),
    )

    def by_name(self, users: QuerySet[Any], name: str, value: str) -> QuerySet[Any]:
        part = value.replace("\0", "").strip()[:150]
        return users.filter(**{f"{get_user_model().USERNAME_FIELD}__icontains": part})
