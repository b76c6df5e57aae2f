"""Verifying a bundle. This needs no archive and no secret key."""

import hashlib
from collections.abc import Collection, Iterable
from contextlib import suppress

from timetravel.audit.chain import read_payload
from timetravel.audit.events import Event
from timetravel.audit.heads import SavedHead
from timetravel.audit.lines import Line
from timetravel.audit.signing import check_signature
from timetravel.audit.verifying import examine
from timetravel.errors import Invalid
from timetravel.evidence.accounts import Deletions, roots_in
from timetravel.evidence.leaves import CHECKPOINT, Leaf, root_of, unpack
from timetravel.evidence.rows import leaf_of
from timetravel.evidence.verdicts import count, signer_sentence

from . import MANIFEST, MEMBERS, RECEIPTS, SEALS
from .reading import Bundle, typed


def verify_bundle(
    bundle: Bundle, heads: Iterable[SavedHead] = (), keys: Collection[str] = ()
) -> list[str]:
    """What was shown, in sentences. Raises Invalid at the first fault."""
    manifest = bundle.manifest
    signer = check_signature(manifest, "The bundle's manifest", keys)
    _check_files(bundle)
    verdict = examine(bundle.trail(), heads, {signer})
    findings = [typed(item, {"text": str}, MANIFEST) for item in manifest["findings"]]
    if broken := [found["text"] for found in findings if found.get("in_archive")]:
        raise Invalid(f"The archive was already altered when this bundle was made. {broken[0]}")
    leaves = {leaf_of(row) for row, _ in bundle.rows()}
    checkpoints = len({leaf.place for leaf in leaves if leaf.kind == CHECKPOINT})
    if not isinstance(receipts := bundle.document(RECEIPTS), list):
        raise Invalid(f"{RECEIPTS} is not a list of receipts.")
    holds = [
        count(checkpoints, "checkpoint"),
        count(sum(1 for _ in bundle.log_entries()), "log line"),
    ]
    holds += [count(len(receipts), "receipt"), count(verdict.count, "entry", "entries")]
    sentences = [
        f"The bundle of thread {manifest['thread_id']!r} is intact: {', '.join(holds)}.",
        signer_sentence(signer, manifest["at"], bool(keys)),
        "It is masked, so its rows cannot be compared with their seals here. When it was "
        f"made, the check found: {manifest['seal_check']}"
        if manifest["masked"]
        else _check_seals(bundle, leaves),
    ]
    sentences += [f"It matches {count(verdict.heads, 'saved head')}."] * bool(verdict.heads)
    sentences += [f"Found when it was made: {found['text']}" for found in findings]
    return sentences


def _check_files(bundle: Bundle) -> None:
    if extra := bundle.files.keys() - {MANIFEST, *MEMBERS}:
        raise Invalid(f"{min(extra)[:100]!r} was added to the bundle.")
    for name in MEMBERS:
        if name not in bundle.files or not bundle.files[name].is_file():
            raise Invalid(f"{name} was removed from the bundle.")
        with bundle.files[name].open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest != bundle.manifest["files"].get(name):
            raise Invalid(f"{name} was altered after the bundle was signed.")


def _check_seals(bundle: Bundle, held: set[Leaf]) -> str:
    kinds = {"seq": int, "salt": str, "leaves": str}
    seals = {typed(seal, kinds, where)["seq"]: seal for where, seal in bundle.lines(SEALS)}
    key, sealed, deletions = bundle.manifest["thread_key"], dict[Leaf, int](), Deletions()
    for line in (line for line in bundle.trail() if line.get("payload")):
        details = read_payload(line["payload"])
        if line["event"] != Event.SEALED:
            deletions.take(line["event"], details)
        elif root := roots_in(details).get(key):
            leaves = _open_seal(bundle, seals.get(line["seq"]), root, line["seq"])
            sealed |= dict.fromkeys(leaves, int(line["seq"]))
    lost = [
        seq
        for leaf, seq in sealed.items()
        if leaf not in held and leaf.place not in deletions.pruned
    ]
    if lost:
        raise Invalid(f"A row that entry {min(lost)} sealed is missing or was altered.")
    unsealed = len(held - sealed.keys())
    rest = f", and {unsealed:,} more were not sealed yet" if unsealed else ""
    return f"{count(len(held) - unsealed, 'row')} match their seals in the trail{rest}."


def _open_seal(bundle: Bundle, seal: Line | None, root: str, seq: int) -> list[Leaf]:
    with suppress(ValueError):
        packed = bytes.fromhex(seal["leaves"]) if seal else b""
        if seal and root_of(bundle.manifest["thread_id"], seal["salt"], packed) == root:
            return unpack(packed)
    raise Invalid(f"The seal of entry {seq} is missing or was altered.")
