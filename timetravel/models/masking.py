from django.db import models

from .threads import Thread


class MaskStamp(models.Model):
    """Says by which masking rules some of a thread's derived data was made.

    Processes that write to one archive can differ in their rules, so a thread can have several.
    A stamp with no thread is for the index of the log lines.
    """

    thread = models.ForeignKey(Thread, models.CASCADE, null=True, db_index=False)
    rules = models.BigIntegerField(db_index=True)  # a digest

    class Meta:
        constraints = [models.UniqueConstraint(fields=["thread", "rules"], name="one_stamp_each")]
