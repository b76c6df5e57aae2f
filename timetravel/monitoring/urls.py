"""The routes of the Health and Deliveries pages, and of the metrics."""

from django.urls import path

from . import api, views

urlpatterns = [
    path("deliveries/", views.deliveries, name="deliveries"),
    path("deliveries/again/", views.again, name="deliveries-again"),
    path("deliveries/test/", views.test, name="deliveries-test"),
    path("deliveries/<int:key>/again/", views.again, name="delivery-again"),
    path("health/", views.health, name="health"),
    path("metrics", views.metrics, name="metrics"),
]

api_urlpatterns = [
    path("health/", api.HealthView.as_view()),
    path("health/measures/", api.MeasuresView.as_view()),
]
