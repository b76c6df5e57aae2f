from django.urls import include, path

app_name = "timetravel"
urlpatterns = [
    path("api/v1/", include("timetravel.api.urls")),
    path("", include("timetravel.web.urls")),
]
