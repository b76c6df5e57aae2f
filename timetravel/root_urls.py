from django.urls import include, path

urlpatterns = [path("", include("timetravel.urls"))]

handler400 = "timetravel.views.bad_request"
handler404 = "timetravel.views.not_found"
handler500 = "timetravel.views.server_error"
