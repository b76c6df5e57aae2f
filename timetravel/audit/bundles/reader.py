"""Reading and verifying a bundle, which needs no archive and no secret key.

Anybody can sign one, so nothing in it is taken on trust.
"""

import datetime as dt
import hashlib
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import zstandard

from timetravel.audit.events import Event
from timetravel.audit.log import read_payload
from timetravel.audit.seals import digests
from timetravel.audit.signatures import Line, SavedHead, check_signature, lines_in, parse
from timetravel.audit.verification import examine, signer_sentence, trail_lines
from timetravel.errors import Invalid
from timetravel.formats import wire
from timetravel.formats.english import counted
from timetravel.formats.rows import Row
from timetravel.threads.logs.entries import LogEntry

from . import FORMAT, LOGS, MANIFEST, MAX_BYTES, MEMBERS, RECEIPTS, ROWS, SEALS, TRAIL

MAX_DOCUMENT_BYTES = 64 * 2**20  # the manifest and the receipts, which are read whole
MAX_DEPTH = 220  # a stored value, and the records around it
_LITTER = {".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini"}
# zipfile raises RuntimeError for a password, and a subclass of it for an unknown compression.
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, zstandard.ZstdError, EOFError, RuntimeError)
_ABOUT: dict[str, type] = {"thread_id": str, "thread_key": int, "source": str, "masked": bool}
_ABOUT |= {"files": dict, "made_by": str, "seal_check": str, "findings": list, "at": str}
_LOG_TEXTS = ("logger", "message", "traceback", "checkpoint_id", "ns", "node", "task_id", "time")
_LOG: dict[str, type] = {**dict.fromkeys(_LOG_TEXTS, str), "level": int, "fields": dict}


def is_bundle(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(2) == b"PK"
    except OSError:
        return path.is_dir()


@contextmanager
def open_bundle(file: Path | IO[bytes], name: str) -> Iterator["Bundle"]:
    """Open a bundle's ZIP file, or the folder that it was unpacked into."""
    try:
        with ExitStack() as stack:
            if isinstance(file, Path) and file.is_dir():
                yield Bundle(file, name)
                return
            archive = stack.enter_context(zipfile.ZipFile(file))
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise Invalid(f"{name} unpacks to more than the limit of {MAX_BYTES >> 30} GiB.")
            if len(names := archive.namelist()) > 100 or len(set(names)) != len(names):
                raise Invalid(f"{name} is not an evidence bundle: it has too many files.")
            yield Bundle(zipfile.Path(archive), name)
    except _ZIP_FAULTS as error:
        raise Invalid(f"{name} is damaged, or is not a ZIP file: {error}.") from None
    except OSError as error:
        raise Invalid(f"{name} cannot be read: {error.strerror or error}.") from None


class Bundle:
    """An open bundle. Its methods read one member each, and check its shape."""

    def __init__(self, root: Any, name: str) -> None:
        found = [path for path in root.iterdir() if path.name not in _LITTER]
        if len(found) == 1 and found[0].is_dir():  # packed again, with its folder
            found = [path for path in found[0].iterdir() if path.name not in _LITTER]
        self.files = {path.name: path for path in found}
        if MANIFEST not in self.files:
            raise Invalid(f"{name} is not an evidence bundle: it has no {MANIFEST}.")
        manifest = self.document(MANIFEST)
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise Invalid(f"{name} is not an evidence bundle that this version can read.")
        self.manifest: Line = _typed(manifest, _ABOUT, MANIFEST)

    def document(self, name: str) -> Any:
        with self.files[name].open("rb") as file:
            data = file.read(MAX_DOCUMENT_BYTES + 1)
        if len(data) > MAX_DOCUMENT_BYTES:
            raise Invalid(f"{name} is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB.")
        return _shallow(parse(data, name), name)

    def lines(self, name: str) -> Iterator[tuple[str, Any]]:
        with self.files[name].open("rb") as file:
            for where, line in lines_in(_unpacked(file) if name == ROWS else file, name):
                yield where, _shallow(line, where)

    def trail(self) -> Iterator[Line]:
        for line in trail_lines(self.lines(TRAIL)):
            if line.get("payload"):
                _shallow(read_payload(line["payload"]), f"An entry of {TRAIL}")
            yield line

    def rows(self) -> Iterator[tuple[Row, str]]:
        """Each row with its standing: current, gone from its source, or replaced by a later one."""
        for where, line in self.lines(ROWS):
            standing = _typed(line, {"standing": str}, where)["standing"]
            try:
                if "write" in line:
                    row: Row = wire.load_write(line["write"])[0]
                else:
                    row = wire.load_checkpoint(line.get("checkpoint"))
            except Invalid as error:
                raise Invalid(f"{where}: {error}") from None
            if row.thread_id != self.manifest["thread_id"]:
                raise Invalid(f"{where} belongs to another thread.")
            yield row, standing

    def log_entries(self) -> Iterator[LogEntry]:
        for where, line in self.lines(LOGS):
            item = _typed(line, _LOG, where)
            fields = {name: item[name] for name in _LOG}
            try:
                fields["time"] = dt.datetime.fromisoformat(fields["time"]).astimezone(dt.UTC)
            except (ValueError, OverflowError):
                raise Invalid(f"{where} has no valid time.") from None
            if not 0 <= fields["level"] < 2**15:
                raise Invalid(f"{where} has no valid level.")
            yield LogEntry(**fields, thread_id=self.manifest["thread_id"], source_name="", uid="")


def verify_bundle(
    bundle: Bundle, heads: Iterable[SavedHead] = (), keys: Collection[str] = ()
) -> list[str]:
    """Verify a bundle, and say what that showed. Raises `Invalid` at the first fault."""
    manifest = bundle.manifest
    signer = check_signature(manifest, "The bundle's manifest", keys)
    _check_files(bundle)
    result = examine(bundle.trail(), heads, {signer})
    findings = [_typed(item, {"text": str}, MANIFEST) for item in manifest["findings"]]
    if broken := [found["text"] for found in findings if found.get("in_archive")]:
        raise Invalid(f"The archive was already altered when this bundle was made. {broken[0]}")
    leaves = {digests.leaf_of(row) for row, _ in bundle.rows()}
    checkpoints = len({leaf.place for leaf in leaves if leaf.kind == digests.CHECKPOINT})
    if not isinstance(receipts := bundle.document(RECEIPTS), list):
        raise Invalid(f"{RECEIPTS} is not a list of receipts.")
    lines = sum(1 for _ in bundle.log_entries())
    parts = [counted(checkpoints, "checkpoint"), counted(lines, "log line")]
    parts += [counted(len(receipts), "receipt"), counted(result.count, "entry", "entries")]
    sentences = [
        f"The bundle of thread {manifest['thread_id']!r} is intact: {', '.join(parts)}.",
        signer_sentence(signer, manifest["at"], bool(keys)),
        "It is masked, so its rows cannot be compared with their seals here. When it was "
        f"made, the check found: {manifest['seal_check']}"
        if manifest["masked"]
        else _check_seals(bundle, leaves),
    ]
    if result.heads:
        sentences.append(f"It matches {counted(result.heads, 'saved head')}.")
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


def _check_seals(bundle: Bundle, present: set[digests.RowDigest]) -> str:
    kinds = {"seq": int, "salt": str, "leaves": str}
    seals = {_typed(seal, kinds, where)["seq"]: seal for where, seal in bundle.lines(SEALS)}
    key, deletions = bundle.manifest["thread_key"], digests.Deletions()
    sealed: dict[digests.RowDigest, int] = {}
    for line in (line for line in bundle.trail() if line.get("payload")):
        details = read_payload(line["payload"])
        if line["event"] != Event.SEALED:
            deletions.take(line["event"], details)
        elif root := digests.roots_in(details).get(key):
            leaves = _open_seal(bundle, seals.get(line["seq"]), root, line["seq"])
            sealed |= dict.fromkeys(leaves, int(line["seq"]))
    missing = sealed.keys() - present
    if lost := [sealed[leaf] for leaf in missing if leaf.place not in deletions.pruned]:
        raise Invalid(f"A row that entry {min(lost)} sealed is missing or was altered.")
    unsealed = len(present - sealed.keys())
    rest = f", and {unsealed:,} more were not sealed yet" if unsealed else ""
    return f"{counted(len(present) - unsealed, 'row')} match their seals in the trail{rest}."


def _open_seal(bundle: Bundle, seal: Line | None, root: str, seq: int) -> list[digests.RowDigest]:
    with suppress(ValueError):
        packed = bytes.fromhex(seal["leaves"]) if seal else b""
        if seal and digests.root_of(bundle.manifest["thread_id"], seal["salt"], packed) == root:
            return digests.unpack(packed)
    raise Invalid(f"The seal of entry {seq} is missing or was altered.")


def _unpacked(file: IO[bytes]) -> Any:
    """A reader of the decompressed file. It is measured first, and refused if too large."""
    decompressor, size = zstandard.ZstdDecompressor(), 0
    with decompressor.stream_reader(file, read_across_frames=True, closefd=False) as reader:
        while chunk := reader.read(2**22):
            if (size := size + len(chunk)) > MAX_BYTES:
                raise Invalid(f"{ROWS} unpacks to more than the limit of {MAX_BYTES >> 30} GiB.")
    file.seek(0)
    return decompressor.stream_reader(file, read_across_frames=True)


def _shallow(value: Any, where: str) -> Any:
    """The value, unless it is nested too deeply for masking and showing, which recurse."""
    level = [value]
    for _ in range(MAX_DEPTH):
        lists = (list(item.values()) if isinstance(item, dict) else item for item in level)
        level = [part for item in lists if isinstance(item, list) for part in item]
        if not level:
            return value
    raise Invalid(f"{where} is nested more than {MAX_DEPTH} levels deep.")


def _typed(item: Any, kinds: Mapping[str, type], where: str) -> Line:
    for name, kind in kinds.items():
        if not isinstance(item, dict) or type(item.get(name)) is not kind:
            raise Invalid(f"{where} has no valid {name}.")
    return dict(item)
