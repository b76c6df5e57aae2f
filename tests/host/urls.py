from django.contrib.staticfiles.views import serve
from django.http import HttpResponse
from django.urls import include, path

urlpatterns = [
    path("ops/", include("timetravel.urls")),
    path("login/", lambda request: HttpResponse("The company's own sign-in")),
    path("assets/<path:path>", serve, {"insecure": True}),
]
