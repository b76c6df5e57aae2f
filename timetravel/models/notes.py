"""What people write down while they look into a thread."""

from django.db import models
from django.utils import timezone

from timetravel.formats.rows import Key

from .fields import AnyText, EncryptedText, OfThread
from .threads import Thread


class Complaint(models.Model):
    thread = models.OneToOneField(Thread, models.CASCADE, primary_key=True)
    reference = AnyText(default="")
    resolved = models.BooleanField(default=False)
    changed_by = AnyText()
    changed_at = models.DateTimeField(default=timezone.now)


class Note(OfThread):
    """About one step, or about the whole thread if it has no checkpoint ID."""

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="notes")
    ns = AnyText(default="")
    checkpoint_id = AnyText(default="")
    text = EncryptedText()
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    created_at = models.DateTimeField(default=timezone.now)

    @property
    def key(self) -> Key:
        return Key(self.ns, self.checkpoint_id)
