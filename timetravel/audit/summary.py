"""Verifying the whole installation, and saying in words what was and was not shown."""

from collections.abc import Collection
from pathlib import Path

from .signatures import SavedHead, head_files, heads_folder, public_key, read_heads
from .verification import VerificationResult


def own_heads(paths: Collection[Path] = (), keys: Collection[str] = ()) -> list[SavedHead]:
    """Those at the paths and in the configured folder, signed by this installation or a key."""
    folder = heads_folder()
    places = [*paths, *([folder] if folder and head_files(folder) else [])]
    return [head for place in places for head in read_heads(place, {*keys, public_key()})]


def count(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or f'{one}s'}"


def trail_sentences(verdict: VerificationResult, *, key_given: bool = False) -> list[str]:
    entries = count(verdict.count, "entry", "entries")
    found = [
        f"The extract is intact: {entries}. It is a part of the trail, not all of it."
        if verdict.extract
        else f"The trail is intact: {entries}, ending in {verdict.last}."
    ]
    if verdict.erased:
        erased = count(verdict.erased, "entry", "entries")
        found.append(f"The details of {erased} were erased, and the trail records that.")
    if verdict.withheld:
        withheld = count(verdict.withheld, "entry", "entries")
        found.append(f"The details of {withheld} are masked: only the signature vouches for them.")
    if verdict.locked:
        locked = count(verdict.locked, "entry", "entries")
        found.append(f"The details of {locked} are encrypted, and their ciphertext is unchanged.")
    if verdict.signer:
        found.append(signer_sentence(verdict.signer, verdict.signed_at, key_given))
    if verdict.heads:
        found.append(f"It matches {count(verdict.heads, 'saved head')}.")
    if verdict.later_heads:
        found.append(f"It is older than {count(verdict.later_heads, 'saved head')}.")
    if not (verdict.heads or verdict.signer):
        found.append("No saved head was compared, so a trail cut short or rewritten would pass.")
    return found


def signer_sentence(key: str, at: str, key_given: bool) -> str:
    signed = f"It was signed at {at[:19].replace('T', ' ')} UTC with the key"
    if key_given:
        return f"{signed} that you gave."
    return f"{signed} {key}. Anybody can make a key: check that this is the installation's."
