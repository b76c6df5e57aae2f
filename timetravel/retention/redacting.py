"""An erasure's reason stays in the audit trail, so it must not repeat what is being erased."""

import re
from collections.abc import Iterator

from timetravel.archive.indexing import MAX_KEY_CHARS
from timetravel.models import Tag
from timetravel.models.retention import FormerKey

from .targets import Target

REDACTED = "[erased]"
_STARTS = re.compile(r"(?<![^\W_])(?=\S)")
_ENDS = re.compile(r"(?<=\S)(?![^\W_])")


def redacted(reason: str, target: Target) -> str:
    """Without the threads' IDs and business keys, wherever they stand as whole words."""
    tags = Tag.objects.filter(thread__in=target.threads)
    tags = tags.exclude(kind__in=[Tag.Kind.NODE, Tag.Kind.ERROR])
    former = FormerKey.objects.filter(thread__in=target.threads)
    keys = {key for rows in (tags, former) for key in rows.values_list("name", "value", "digest")}
    names = {thread.thread_id for thread in target.threads} | {value for _, value, _ in keys}
    names |= {target.key.value} if target.key else set()
    names.update(target.erased_ids)
    names.update(_masked_in(reason, {digest: name for name, value, digest in keys if not value}))
    present = [name for name in names if name and name.casefold() in reason.casefold()]
    choices = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
    whole_words = rf"(?i)(?<![^\W_])(?:{choices})(?![^\W_])"
    return re.sub(whole_words, REDACTED, reason) if present else reason


def _masked_in(reason: str, masked: dict[int, str]) -> Iterator[str]:
    """Only a masked key's name and digest are kept, so each run of words is tried as its value."""
    names = set(masked.values())
    ends = [end.start() for end in _ENDS.finditer(reason)]
    for start in (found.start() for found in _STARTS.finditer(reason) if names):
        for words in (reason[start:end] for end in ends if 0 < end - start <= MAX_KEY_CHARS):
            if any(Tag.key_digest(name, words) in masked for name in names):
                yield words
