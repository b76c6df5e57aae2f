from django.urls import include, path

urlpatterns = [path("", include("timetravel.urls"))]

handler400 = "timetravel.web.errors.bad_request"
handler404 = "timetravel.web.errors.not_found"
handler500 = "timetravel.web.errors.server_error"
