"""The serializers and fields that all of the API shares."""

from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from django.db import models
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from .accounts.masking import masked_text
from .errors import Invalid
from .formats.values import plain

M = TypeVar("M", bound=models.Model)
AnyField = partial(serializers.JSONField, allow_null=True)
# Optional text in which spaces count, such as an ID.
VerbatimField = partial(serializers.CharField, required=False, trim_whitespace=False)


class ObjectListField(serializers.ListField):
    child = serializers.DictField()


class StringListField(serializers.ListField):
    child = serializers.CharField()


class TimeField(serializers.DateTimeField):
    """A time as it is stored, in UTC, whatever the project's time zone and format."""

    def __init__(self, **options: Any) -> None:
        super().__init__(format=None, **options)


class TextOrNullField(serializers.CharField):
    """Text that is null in a reply where it is empty in the archive."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_null=True, **options)

    def to_representation(self, value: Any) -> Any:
        return str(value) or None


class MaskedTextField(serializers.CharField):
    """Text, masked by the rules of the source that the path `by` leads to."""

    def __init__(self, by: str = "thread.source", **options: Any) -> None:
        super().__init__(**options)
        self._source_of = attrgetter(by)

    def get_attribute(self, row: Any) -> str | None:
        text = masked_text(super().get_attribute(row) or "", self._source_of(row))
        return None if self.allow_null and not text else text


@extend_schema_field({"nullable": True})
class ValueField(serializers.JSONField):
    """Any decoded value, as plain JSON."""

    def to_representation(self, value: Any) -> Any:
        return plain(value)


class Serializer(serializers.Serializer[Any]):
    """A reply that is made from any object or mapping, or a query string."""


class ModelSerializer(serializers.ModelSerializer[M]):
    """A reply that is made from a row. Rows are changed by actions, never by a serializer."""

    serializer_field_mapping = {
        **serializers.ModelSerializer.serializer_field_mapping,
        models.DateTimeField: TimeField,
    }

    def get_extra_kwargs(self) -> dict[str, Any]:
        """Read-only, so that the OpenAPI document promises every key."""
        given = super().get_extra_kwargs()
        return {name: {"read_only": True, **given.get(name, {})} for name in self.Meta.fields}


class BodySerializer(Serializer):
    """A request's body. It refuses unknown keys.

    Ignoring a misspelt "edits" would approve a payment without its correction.
    """

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, dict) and (unknown := data.keys() - self.fields.keys()):
            known = ", ".join(self.fields)
            raise Invalid(f"{min(unknown)!r} is not a key of this body. Known: {known}.")
        return super().to_internal_value(data)


class ReasonSerializer(BodySerializer):
    reason = serializers.CharField(default="", allow_blank=True)


class ErrorSerializer(Serializer):
    detail = serializers.CharField()
    field = serializers.CharField(required=False, help_text="The part of the input at fault.")


class IdSerializer(Serializer):
    id = serializers.IntegerField()


class OnePageSerializer(Serializer):
    # A list in the shape of a paged one. A subclass declares its `results`.
    next = serializers.CharField(allow_null=True, help_text="Always null.")


class AcceptedSerializer(Serializer):
    """The run that will do what was asked, if one is needed."""

    run = IdSerializer(allow_null=True)
