"""Runs, whose table is also their queue, with their leases, graphs and live actions."""

from typing import Any

from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.text import Truncator

from timetravel import conf
from timetravel.runner.protocol.specs import Ability, Interpreter

from .fields import AnyJson, AnyText, AtCheckpoint, EncryptedJson, EncryptedText, OfThread
from .reviews import Asked, Decision, Review
from .sources import Source
from .threads import Thread


class Run(OfThread):
    """One job of the executor. This table is the queue."""

    class Kind(models.TextChoices):
        DECISION = "decision"
        PREVIEW = "preview"
        HANDOVER = "handover"  # a decision that the application carries out itself
        EXPERIMENT = "experiment"
        FORK_PREVIEW = "fork_preview"
        OPERATION = "operation"  # a retry, edit, rollback or the like, on a live thread

    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        REFUSED = "refused"
        CANCELLED = "cancelled"
        TIMED_OUT = "timed_out", "Timed out"
        UNKNOWN = "unknown"

    EXPERIMENT_KINDS = (Kind.EXPERIMENT, Kind.FORK_PREVIEW)
    LOCKING = (Status.RUNNING, Status.UNKNOWN)
    ACTIVE = (Status.QUEUED, Status.RUNNING)
    UNSETTLED = (*ACTIVE, Status.UNKNOWN)

    # A live run's request holds only names and IDs, which are needed to end it even with no key.
    ENCRYPTED_ONLY_IF = {"request": {"live": False}}

    kind = models.CharField(max_length=12, choices=Kind)
    # A live run may write to the source, and holds the thread's lock.
    live = models.BooleanField()
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="runs")
    review = models.ForeignKey(Review, models.CASCADE, related_name="runs", null=True)
    decision = models.OneToOneField(Decision, models.CASCADE, null=True)
    graph = models.TextField()
    request = EncryptedJson(default=dict)  # what a preview is to try

    status = models.CharField(max_length=12, choices=Status, default=Status.QUEUED)
    # New each time it is taken, so a worker that lost its lease can never act on the run again.
    lease = models.CharField(max_length=32, default="")
    lease_until = models.DateTimeField(null=True)
    cancel_requested = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)
    # Committed before the first write or node. No step of such a run is started again.
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)

    error = EncryptedText(default="")
    traceback = EncryptedText(default="")
    result = EncryptedJson(default=dict)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["thread"],
                condition=models.Q(live=True, status__in=["running", "unknown"]),
                name="one_live_run_per_thread",
            )
        ]
        indexes = [models.Index(fields=["status", "id"], name="run_queue")]

    def get_absolute_url(self) -> str:
        return reverse("timetravel:run", args=[self.pk])

    @property
    def active(self) -> bool:
        return self.status in self.ACTIVE

    @property
    def suspended(self) -> bool:
        """Whether it stopped between two steps for a restart, and has not gone on yet."""
        return self.live and "suspended_at" in self.request

    @property
    def on_server(self) -> bool:
        """Whether its thread's server was asked to carry it out, so any worker can follow it."""
        return self.live and bool(self.started_at) and "server" in self.request

    @property
    def overdue(self) -> bool:
        """Whether its nodes have been running for so long that a person should look."""
        if not (self.live and self.started_at and self.status == self.Status.RUNNING):
            return False
        return (timezone.now() - self.started_at).total_seconds() > conf.current().overdue_after

    @property
    def was_settled(self) -> bool:
        """Whether its outcome was unknown, until a person said what they had found."""
        return "settled_by" in self.result


class Lease(models.Model):
    """A duty that one process holds for as long as it keeps renewing it.

    Unlike a lock, it passes on when its holder is frozen. Its times are the database's.
    """

    name = models.TextField(unique=True)
    holder = models.TextField()
    since = models.DateTimeField()
    until = models.DateTimeField()
    details = AnyJson(default=dict)


class Share(models.Model):
    """One part of a large read: the threads whose ID hashes to `number`. It names none of them."""

    source = models.ForeignKey(Source, models.CASCADE, related_name="shares")
    number = models.PositiveIntegerField()
    checkpoints = models.PositiveBigIntegerField()
    # Where the store stood before any share was read. The source gets it once all are done.
    cursor = AnyJson(default=dict)
    done = models.BooleanField(default=False)
    # Some thread could not be archived, so the source's watcher must try it and report it.
    faulty = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "number"], name="one_share_each")]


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

    @property
    def interpreters(self) -> list[Interpreter]:
        """Where it is loaded: one interpreter, unless its workers differ."""
        found = [load["interpreter"] for load in self.loads if load.get("interpreter")]
        return [Interpreter(**one) for at, one in enumerate(found) if one not in found[:at]]

    def refusal(self, ability: Ability) -> str:
        """Why none of its interpreters can do this safely, or an empty string."""
        reasons = [interpreter.refusals.get(ability, "") for interpreter in self.interpreters]
        return reasons[0] if reasons and all(reasons) else ""

    def as_edited(self) -> "Graph":
        """The graph as experiments find it, which import its files as they are now."""
        if "info" not in self.edited or self.state == self.State.ABSENT:
            return self
        described = {"state": self.State.READY, "info": self.edited["info"], "loads": self.loads}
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


class Operation(AtCheckpoint, Asked):
    """What a person asked to be done to a live thread, or to be previewed."""

    class Action(models.TextChoices):
        RETRY = "retry", "Retry the failed step"
        CONTINUE = "continue", "Continue the run"
        EDIT = "edit", "Edit the state"
        ROLLBACK = "rollback", "Roll back"
        ADOPT = "adopt", "Adopt the result"
        RESULT = "result", "Go on with a result given by hand"
        END = "end", "End the run"

    RUNS_NODES = (Action.RETRY, Action.CONTINUE, Action.RESULT)
    ONLY_TO_RECOVER = (Action.RESULT, Action.END)
    _DONE = {
        "retry": "retried",
        "continue": "continued",
        "edit": "edited",
        "rollback": "rolled back",
        "adopt": "adopted",
        "result": "gave a result by hand",
        "end": "ended the run",
    }

    run = models.OneToOneField(Run, models.CASCADE, related_name="operation")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="operations")
    action = models.CharField(max_length=10, choices=Action)
    # A rollback's target, an experiment's last checkpoint, or else the head that is acted on.
    ns = AnyText(default="")
    checkpoint_id = AnyText()
    # The experiment's thread. Its name is kept, since it can be deleted once it is adopted.
    adopted = models.ForeignKey(Thread, models.SET_NULL, null=True, related_name="+")
    adopted_name = AnyText(default="")
    # What a person gave in place of unfinished tool calls and nodes, by `unfinished.Work.id`.
    results = EncryptedJson(default=dict)
    # Those that are to run or, for a rollback, that had been started since its target.
    nodes = AnyJson(default=list)
    # A fingerprint of the live heads and their writes, as the person saw them.
    seen = models.CharField(max_length=32)
    confirm_stalled = models.BooleanField(default=False)
    confirm_repeat = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["thread", "actor", "idempotency_key"],
                condition=~models.Q(idempotency_key=""),
                name="one_operation_per_idempotency_key",
            )
        ]

    def get_absolute_url(self) -> str:
        return reverse("timetravel:operation", args=[self.run_id])

    @property
    def approved_first(self) -> Any:
        """The first of two approvals, if it took two: one on its review, or else its own."""
        return getattr(self, "approval", None) or getattr(self, "own_approval", None)

    @property
    def done(self) -> str:
        return self._DONE[self.action]

    @property
    def summary(self) -> str:
        """What was done, with an experiment's name, and the run's status unless it worked."""
        words = [self.done]
        if self.adopted_name:
            words.append(f"“{Truncator(self.adopted_name).chars(40)}”")
        if self.run.status != Run.Status.SUCCEEDED:
            words.append(f"({self.run.get_status_display().lower()})")
        return " ".join(words)


class BulkRetry(models.Model):
    """One request to retry every thread that has failed with one error."""

    error = models.BigIntegerField()  # the digest of its tag
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    idempotency_key = models.CharField(max_length=64, default="")
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["actor", "idempotency_key"],
                condition=~models.Q(idempotency_key=""),
                name="one_bulk_retry_per_idempotency_key",
            )
        ]

    def get_absolute_url(self) -> str:
        return reverse("timetravel:bulk-retry", args=[self.pk])


class BulkResult(models.Model):
    """A thread's run in a bulk retry, or why it got none."""

    bulk = models.ForeignKey(BulkRetry, models.CASCADE, related_name="results", db_index=False)
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="+")
    run = models.ForeignKey(Run, models.CASCADE, null=True, related_name="+")
    refusal = AnyText(default="")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["bulk", "thread"], name="one_bulk_result_per_thread")
        ]

    @property
    def status(self) -> str:
        return self.run.status if self.run else "skipped"

    @property
    def error(self) -> str:
        return self.run.error if self.run else self.refusal
