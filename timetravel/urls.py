"""Every route of the dashboard. Each package lists its own pages and API routes."""

from django.urls import include, path

from . import views
from .accounts import urls as accounts
from .audit import urls as audit
from .experiments import urls as experiments
from .monitoring import urls as monitoring
from .reviews import urls as reviews
from .runs import urls as runs
from .sources import urls as sources
from .threads import urls as threads

_PACKAGES = (threads, reviews, runs, experiments, sources, audit, accounts, monitoring)

api_urlpatterns = [route for package in _PACKAGES for route in package.api_urlpatterns]

app_name = "timetravel"
urlpatterns = [
    *(route for package in _PACKAGES for route in package.urlpatterns),
    path("api/v1/", include(api_urlpatterns)),
    path("api/v1/docs/", views.api_docs, name="api-docs"),
    path("api/v1/schema/", views.schema, {"routes": api_urlpatterns}, name="api-schema"),
    path("healthz", views.healthz, name="healthz"),
]
