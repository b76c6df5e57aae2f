"""How several processes share work."""

from django.db import models

from .fields import AnyJson
from .sources import Source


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
