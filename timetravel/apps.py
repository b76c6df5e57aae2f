from functools import cached_property
from typing import TYPE_CHECKING

from django.apps import AppConfig
from django.utils.module_loading import import_string

if TYPE_CHECKING:
    from timetravel.models.kinds import Capabilities


class TimetravelConfig(AppConfig):
    name = "timetravel"
    default_auto_field = "django.db.models.BigAutoField"

    @cached_property
    def attachable(self) -> "dict[str, Capabilities]":
        """What each backend declares. They load drivers, so they are not loaded until then."""
        backends = import_string("timetravel.sources.backends.BACKENDS")
        return {kind: backend.capabilities for kind, backend in backends.items()}
