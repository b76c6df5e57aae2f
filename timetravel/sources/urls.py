from django.urls import path

from . import api, views

urlpatterns = [
    path("sources/", views.source_list, name="sources"),
    path("sources/add/", views.add, name="source-add"),
    path("sources/upload/", views.upload, name="source-upload"),
    path("sources/<int:key>/", views.change, name="source-change"),
]

api_urlpatterns = [
    path("sources/", api.SourceViewSet.as_view({"get": "list"})),
    path("sources/attach/", api.AttachView.as_view()),
    path("push/", api.PushView.as_view()),
]
