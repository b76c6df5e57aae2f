"""Finding the Django project that holds the archive, or standing in for one."""

import os
import threading
from importlib import import_module

import django
from django.apps import apps
from django.conf import ENVIRONMENT_VARIABLE, settings

from timetravel.errors import Invalid

_SETTINGS = "timetravel.settings"
_booting = threading.RLock()


def boot() -> None:
    with _booting:
        if not settings.configured and os.environ.get(ENVIRONMENT_VARIABLE, "") in ("", _SETTINGS):
            # Unlike naming the module, this leaves the script's logging and time zone alone.
            own = {k: v for k, v in vars(import_module(_SETTINGS)).items() if k.isupper()}
            public = {name: value for name, value in own.items() if not name.startswith("_")}
            settings.configure(**public, LOGGING_CONFIG=None)
        if not any(app.partition(".apps.")[0] == "timetravel" for app in settings.INSTALLED_APPS):
            raise Invalid(
                'This Django project does not have "timetravel" in INSTALLED_APPS. Add it and '
                "migrate, or keep your own saver and wrap it in timetravel.client.mirror."
            )
        if not apps.loading:  # it stays true once set-up has begun
            django.setup()


def standalone() -> bool:
    """False inside a user's project, whose own `migrate` decides when its tables change."""
    return getattr(settings, "ROOT_URLCONF", "") == "timetravel.root_urls"
