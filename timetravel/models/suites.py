"""Regression suites, their cases, and the results of running them."""

from typing import Self

from django.db import models
from django.urls import reverse
from django.utils import timezone

from timetravel.formats.rows import Key

from .fields import AnyJson, AnyText, EncryptedJson, OfThread
from .sources import Source
from .threads import Thread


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


class Case(OfThread):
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

    @property
    def key(self) -> Key:
        return Key(self.ns, self.checkpoint_id)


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
