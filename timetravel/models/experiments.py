from django.db import models
from django.utils import timezone

from .fields import AnyText
from .threads import Thread


class Experiment(models.Model):
    """A named thread that exists only in the archive, linked to where it started from."""

    thread = models.OneToOneField(Thread, models.CASCADE, related_name="experiment")
    origin = models.ForeignKey(Thread, models.CASCADE, related_name="experiments")
    ns = AnyText(default="")
    checkpoint_id = AnyText()
    name = AnyText()
    reason = AnyText(default="")
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    created_at = models.DateTimeField(default=timezone.now)
