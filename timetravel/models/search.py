"""The search index: tags and passages. All of it is derived, and can be built again."""

import hashlib
import re
import unicodedata
from functools import lru_cache

from django.db import models

from .fields import AnyText
from .logs import LogLine
from .threads import Thread


def _digest(*parts: str) -> int:
    text = "\x00".join(parts).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(text).digest()[:8], signed=True)


@lru_cache(maxsize=1024)
def _bare(name: str) -> str:
    path = name.casefold().split(".")
    return re.sub(r"[\W_]", "", "".join(path[-2:] if path[-1] == "id" else path[-1:]))


class Tag(models.Model):
    """A business key, node or error of a thread, with the checkpoint at which it first shows."""

    class Kind(models.TextChoices):
        KEY = "key"
        NODE = "node"
        ERROR = "error"

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="tags", db_index=False)
    kind = models.CharField(max_length=8, choices=Kind)
    name = AnyText(default="")
    value = AnyText()
    digest = models.BigIntegerField()  # of the name and value
    value_digest = models.BigIntegerField(db_index=True)
    ns = AnyText(default="")
    checkpoint_id = AnyText(default="")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["thread", "digest"], name="one_tag_each")]
        indexes = [models.Index(fields=["digest"], name="tag_by_digest")]

    @staticmethod
    def digest_of(kind: str, name: str, value: object) -> int:
        """A tag's hash. A key matches in any case, and `order.id` and `orderId` mean `order_id`."""
        text = str(value)
        if kind == Tag.Kind.KEY:
            text = unicodedata.normalize("NFKC", text).strip().casefold()
        return _digest(kind, _bare(name), text)

    @staticmethod
    def key_digest(name: str, value: object) -> int:
        return Tag.digest_of(Tag.Kind.KEY, name, value)


class Passage(models.Model):
    """A stretch of text in the full-text index, from a thread or from a log line.

    The index itself is of the database's own kind: see `archive.fulltext`.
    """

    thread = models.ForeignKey(Thread, models.CASCADE, null=True, db_index=False)
    line = models.ForeignKey(LogLine, models.CASCADE, null=True, db_index=False)
    ns = AnyText(default="")
    checkpoint_id = AnyText(default="")
    place = AnyText(default="")  # the field, "error" or "question"
    digest = models.BigIntegerField()
    text = models.BinaryField()  # compressed
    # On Postgres, the folded words that its index is made from.
    words = models.TextField(null=True)  # noqa: DJ001

    class Meta:
        indexes = [
            models.Index(fields=["thread", "digest"], name="passage_by_thread"),
            models.Index(
                fields=["line"], condition=models.Q(line__isnull=False), name="passage_by_line"
            ),
        ]
