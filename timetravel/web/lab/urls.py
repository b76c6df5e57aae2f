from django.urls import path

from . import comparing, experiments, forking

urlpatterns = [
    path("experiments/", experiments.experiment_list, name="experiments"),
    path("experiments/<int:key>/", experiments.experiment_page, name="experiment"),
    path("experiments/<int:key>/continue/", experiments.go_on, name="experiment-continue"),
    path("experiments/<int:key>/cancel/", experiments.cancel, name="experiment-cancel"),
    path("experiments/<int:key>/delete/", experiments.delete, name="experiment-delete"),
    path("experiments/compare/", comparing.compare_page, name="compare"),
    path("experiments/previews/<int:key>/", forking.preview_result, name="fork-preview-result"),
    path("threads/<int:key>/fork/", forking.fork_page, name="fork"),
    path("threads/<int:key>/fork/preview/", forking.preview, name="fork-preview"),
]
