"""The routes of the Health and Deliveries pages, and of the metrics."""

from django.urls import path

from .health import api as health_api
from .health import views as health_views
from .notifications import views as notifications_views

urlpatterns = [
    path("deliveries/", notifications_views.deliveries, name="deliveries"),
    path("deliveries/again/", notifications_views.again, name="deliveries-again"),
    path("deliveries/test/", notifications_views.test, name="deliveries-test"),
    path("deliveries/<int:key>/again/", notifications_views.again, name="delivery-again"),
    path("health/", health_views.health, name="health"),
    path("metrics", health_views.metrics, name="metrics"),
]

api_urlpatterns = [
    path("health/", health_api.HealthView.as_view()),
    path("health/measures/", health_api.MeasuresView.as_view()),
]
