from django.db import models

from .fields import AnyJson, AnyText


class Graph(models.Model):
    """What the executor learnt by loading a graph, published so that pages import no user code."""

    class State(models.TextChoices):
        LOADING = "loading"
        READY = "ready"
        BROKEN = "broken"
        # Known from an earlier start. Its breakpoints and fields still apply, but it cannot run.
        ABSENT = "absent"

    name = models.TextField(unique=True)
    target = AnyText()
    state = models.CharField(max_length=10, choices=State)
    info = AnyJson(default=dict)  # a `graphs.jobs.GraphInfo`
    error = AnyText(default="")
    traceback = AnyText(default="")

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name
