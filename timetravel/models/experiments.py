"""Experiments and regression suites."""

from typing import Self

from django.db import models
from django.urls import reverse
from django.utils import timezone

from timetravel.formats.rows import Encoded

from .fields import AnyJson, AnyText, AtCheckpoint, EncryptedJson, EncryptingQuerySet, OfThread
from .runs import Run
from .sources import Source
from .threads import Thread


class ExperimentQuerySet(EncryptingQuerySet["Experiment"]):
    def listed(self) -> Self:
        """Those that have not been deleted."""
        return self.filter(deleted=False)

    def with_threads(self) -> Self:
        """With the threads, sources and run that a page or a reply shows of each."""
        related = "thread__source__origin", "origin__source", "root__source", "run"
        return self.select_related(*related).defer("memory")


class Experiment(AtCheckpoint, OfThread):
    """A named thread that exists only in the archive, linked to where it started from."""

    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        DONE = "done"
        INTERRUPTED = "interrupted", "Asks a question"
        HELD = "held", "Waits for confirmation"
        PAUSED = "paused"
        FAILED = "failed"
        TIMED_OUT = "timed_out", "Timed out"
        CANCELLED = "cancelled"
        REFUSED = "refused"

    _BY_ENDING = {"done": Status.DONE, "question": Status.INTERRUPTED, "held": Status.HELD}
    _BY_ENDING |= dict.fromkeys(("breakpoint", "stop", "step"), Status.PAUSED)

    thread = models.OneToOneField(Thread, models.CASCADE, related_name="experiment")
    # The thread that it was forked from, which may be another experiment's, and the real one.
    origin = models.ForeignKey(Thread, models.CASCADE, related_name="experiments")
    root = models.ForeignKey(Thread, models.CASCADE, related_name="+", null=True)
    ns = AnyText(default="")
    checkpoint_id = AnyText()
    # The real thread's live head when this, or the experiment that it was forked from, began.
    origin_head = AnyText(default="")
    name = AnyText()
    reason = AnyText(default="")
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    created_at = models.DateTimeField(default=timezone.now)
    # Deleted and listed nowhere, but its thread stays while a saved case or a fork starts there.
    deleted = models.BooleanField(default=False)
    # Shared by variants and repeats that were started together.
    batch = models.CharField(max_length=32, default="")
    idempotency_key = models.CharField(max_length=64, default="")

    graph = models.TextField(default="")
    fork = EncryptedJson(default=dict)  # a `runner.protocol.forks.Fork`; it may hold secrets
    timeout = models.FloatField(default=120)
    step_limit = models.PositiveIntegerField(default=100)

    run = models.ForeignKey(Run, models.SET_NULL, related_name="+", null=True)  # the latest
    code = AnyJson(default=dict)  # the version that its latest run ran
    # How its latest run ended: a `ForkEnding`, "error" or "stopped". Empty if it was cut off.
    ending = models.CharField(max_length=12, default="")
    # Encoded by the thread's serializer, and so encrypted if the thread is.
    memory_codec = models.TextField(default="")
    memory = models.BinaryField(default=b"")
    holds_codec = models.TextField(default="")
    holds = models.BinaryField(default=b"")  # its blocked calls

    objects = ExperimentQuerySet.as_manager()  # type: ignore[misc]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        if self.deleted:
            return self.thread.get_absolute_url()
        return reverse("timetravel:experiment", args=[self.pk])

    @property
    def real_thread(self) -> Thread:
        return self.root or self.origin

    @property
    def active(self) -> bool:
        return self.run is not None and self.run.active

    @property
    def status(self) -> str:
        status = self.run.status if self.run else self.Status.FAILED
        if not self.active and self.ending in self._BY_ENDING:
            return str(self._BY_ENDING[self.ending].value)
        refused_later = status == Run.Status.REFUSED and self.ending
        return "failed" if refused_later or status not in self.Status.values else str(status)

    @property
    def status_label(self) -> str:
        return str(self.Status(self.status).label)

    @property
    def progress(self) -> str:
        """What its active run is doing."""
        assert self.run is not None
        if self.run.cancel_requested:
            return "Stopping"
        if self.status == self.Status.QUEUED:
            return "Waiting for a free worker"
        if not self.run.started_at:
            return "Loading the graph"
        return f"Running {', '.join(self.thread.next)}".strip()

    @property
    def why_paused(self) -> str:
        """The heading for one that can be continued, and waits for no answer."""
        return {
            "breakpoint": "Paused at one of the graph's breakpoints",
            "stop": "Stopped where you asked",
            "step": "Paused after one step",
            "error": "Trying again runs the failed node from its start",
        }.get(self.ending, "It can go on from here")

    @property
    def resumable(self) -> bool:
        """Whether it can be continued. One that was killed cannot: its effects are unknown."""
        return not self.active and self.ending not in ("", "done")

    @property
    def never_started(self) -> bool:
        """Whether it was refused before anything ran, so that it can be tried again."""
        return self.status == self.Status.REFUSED and not self.thread.checkpoint_count

    @property
    def stored_memory(self) -> Encoded | None:
        return Encoded(self.memory_codec, bytes(self.memory)) if self.memory_codec else None

    @property
    def stored_blocked_calls(self) -> Encoded | None:
        return Encoded(self.holds_codec, bytes(self.holds)) if self.holds_codec else None


class SuiteQuerySet(models.QuerySet["Suite"]):
    def with_summary(self) -> Self:
        """With `case_count`, and the `last_run`, `last_status` and `last_at` of the latest run."""
        latest = SuiteRun.objects.filter(suite=models.OuterRef("pk")).order_by("-pk")[:1]
        return self.select_related("source").annotate(
            case_count=models.Count("cases"),
            last_run=models.Subquery(latest.values("pk")),
            last_status=models.Subquery(latest.values("status")),
            last_at=models.Subquery(latest.values("created_at")),
        )


class Suite(models.Model):
    """A named set of cases from one source, whose roles and masks apply to all of it."""

    name = models.CharField(max_length=80, unique=True)
    source = models.ForeignKey(Source, models.CASCADE, related_name="suites")
    created_at = models.DateTimeField(default=timezone.now)

    objects = SuiteQuerySet.as_manager()

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("timetravel:suite", args=[self.pk])


class Case(AtCheckpoint, OfThread):
    """A checkpoint that is kept, to be run again against later code."""

    suite = models.ForeignKey(Suite, models.CASCADE, related_name="cases", null=True)
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="cases")
    ns = AnyText(default="")
    checkpoint_id = AnyText()
    name = AnyText(default="")
    created_at = models.DateTimeField(default=timezone.now)
    author = AnyText(default="")
    graph = models.TextField(default="")
    definition = EncryptedJson(default=dict)  # a `Definition`; it may hold secrets
    # As configured when it was last saved, since a command may run without the server's settings.
    guarded_nodes = AnyJson(default=list)
    # Counts changes, so that a result is never taken for that of a later definition.
    revision = models.PositiveIntegerField(default=0)
    # What a run is compared with: a `Trace`, encoded by `experiments.suites.storage`.
    baseline = models.BinaryField(default=b"")
    accepted_by = AnyText(default="")
    accepted_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("timetravel:case", args=[self.pk])


class SuiteRun(models.Model):
    """One run of all of a suite's cases."""

    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        PASSED = "passed"
        FAILED = "failed"
        CANCELLED = "cancelled"

    ACTIVE = (Status.QUEUED, Status.RUNNING)

    suite = models.ForeignKey(Suite, models.CASCADE, related_name="runs")
    status = models.CharField(max_length=12, choices=Status, default=Status.QUEUED)
    actor_name = AnyText()
    error = AnyText(default="")
    created_at = models.DateTimeField(default=timezone.now)
    lease_until = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["suite"],
                condition=models.Q(status__in=["queued", "running"]),
                name="one_active_run_per_suite",
            )
        ]

    def get_absolute_url(self) -> str:
        return reverse("timetravel:suite-run", args=[self.pk])

    @property
    def active(self) -> bool:
        return self.status in self.ACTIVE

    @classmethod
    def cancel_emptied(cls) -> None:
        """Cancel the passed runs whose cases have all been deleted, since they prove nothing."""
        emptied = cls.objects.filter(status=cls.Status.PASSED, results=None)
        emptied.update(status=cls.Status.CANCELLED, error="Its cases have been deleted.")


class CaseResultQuerySet(models.QuerySet["CaseResult"]):
    def with_cases(self) -> Self:
        """In the order of their cases, each with its case and that case's thread."""
        return self.select_related("case__thread").defer("case__baseline").order_by("case")


class CaseResult(models.Model):
    """How one case went in one run."""

    class Status(models.TextChoices):
        WAITING = "waiting", "Not run"
        PASSED = "passed"
        DRIFTED = "drifted"
        FAILED = "failed"
        ERROR = "error", "Could not finish"

    run = models.ForeignKey(SuiteRun, models.CASCADE, related_name="results")
    case = models.ForeignKey(Case, models.CASCADE, related_name="results")
    revision = models.PositiveIntegerField(default=0)  # the case's, when it ran
    status = models.CharField(max_length=12, choices=Status, default=Status.WAITING)
    headline = AnyText(default="")  # masked again when it is shown
    code = AnyJson(default=dict)
    seconds = models.FloatField(default=0)
    accepted = models.BooleanField(default=False)
    report = models.BinaryField(default=b"")  # a `Report`, encoded as a case's baseline is

    objects = CaseResultQuerySet.as_manager()

    def get_absolute_url(self) -> str:
        return reverse("timetravel:case-result", args=[self.pk])

    @property
    def status_label(self) -> str:
        label = self.get_status_display().lower()
        return f"{label}, accepted" if self.accepted else label
