from django.db import models
from django.utils import timezone

from timetravel.formats.rows import Key

from .fields import AnyText
from .threads import Thread


class Case(models.Model):
    """A checkpoint that is kept, to be run again against later code."""

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="cases")
    ns = AnyText(default="")
    checkpoint_id = AnyText()
    name = AnyText(default="")
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name

    @property
    def key(self) -> Key:
        return Key(self.ns, self.checkpoint_id)
