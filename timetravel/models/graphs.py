"""The registered graphs, and what engineers answered about them."""

from django.db import models
from django.utils import timezone

from .fields import AnyJson, AnyText


class Graph(models.Model):
    """What the executor learnt by loading a graph, published so that pages import no user code."""

    class State(models.TextChoices):
        LOADING = "loading"
        READY = "ready"
        BROKEN = "broken"
        # Its factory needs the config of a thread, and there is no such thread yet.
        WAITING = "waiting"
        # Known from an earlier start. Its breakpoints and fields still apply, but it cannot run.
        ABSENT = "absent"

    name = models.TextField(unique=True)
    target = AnyText()
    state = models.CharField(max_length=10, choices=State)
    info = AnyJson(default=dict)  # a `runner.protocol.jobs.GraphInfo`
    error = AnyText(default="")
    traceback = AnyText(default="")
    # While its files differ from what live runs have loaded: their "info", or their "error".
    edited = AnyJson(default=dict)
    loads = AnyJson(default=list)  # a `runs.graphs.reloads.Load` for each process that runs it
    reloads = models.PositiveIntegerField(default=0)  # counts people's requests

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def as_edited(self) -> "Graph":
        """The graph as experiments find it, which import its files as they are now."""
        if "info" not in self.edited or self.state == self.State.ABSENT:
            return self
        described = {"state": self.State.READY, "info": self.edited["info"]}
        return Graph(pk=self.pk, name=self.name, target=self.target, **described)


class SetupAnswer(models.Model):
    """What an engineer has said about one node or one context field of a graph.

    It goes by the graph's name, and so outlasts the `Graph` row and any change to the code.
    """

    class Kind(models.TextChoices):
        NODE = "node"
        CONTEXT = "context"

    graph = models.TextField()
    kind = models.CharField(max_length=10, choices=Kind)
    name = AnyText()  # a node's path, or a field
    # "safe" or "guarded" for a node, and "default" for a field. Empty while nobody has said.
    answer = models.CharField(max_length=10, default="")
    actor_name = AnyText(default="")
    answered_at = models.DateTimeField(default=timezone.now)
    # The code of a node that only showed itself in a run, such as one that another node builds.
    code = AnyText(default="")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["graph", "kind", "name"], name="one_setup_answer")
        ]

    def __str__(self) -> str:
        return f"{self.graph}: {self.name}"
