"""Signed JSON Lines: reading and writing them, their Ed25519 signatures, and signed heads."""

import io
import json
import secrets
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import webencodings
from Crypto.PublicKey import ECC
from Crypto.Signature import eddsa
from django.utils import timezone
from django.utils.crypto import salted_hmac

from timetravel import conf
from timetravel.errors import Invalid
from timetravel.formats.json_input import unique_keys
from timetravel.models import AuditHead

Line = dict[str, Any]
MAX_LINE_CHARS = 256 * 2**20
_MAX_BLANK_LINES = 1000
SIGNATURE_FIELDS = ("at", "key", "signature")


def canonical(value: Any) -> bytes:
    """The one spelling of a value that is hashed or signed."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def dump_line(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def parse(text: str | bytes, where: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError):
        raise Invalid(f"{where} is not JSON.") from None


def lines_in(file: IO[bytes], name: str) -> Iterator[tuple[str, Any]]:
    """Parse a JSON Lines file. Each value comes after the words that name its line."""
    last = 0
    for number, text in enumerate(_text_lines(file, name), 1):
        where = f"Line {number} of {name}"
        if len(text) > MAX_LINE_CHARS:
            raise Invalid(f"{where} is longer than the limit of {MAX_LINE_CHARS >> 20} MiB.")
        if number - last > _MAX_BLANK_LINES:
            raise Invalid(f"{where} follows {_MAX_BLANK_LINES:,} empty lines.")
        if text.strip():
            last = number
            yield where, parse(text, where)


def _text_lines(file: IO[bytes], name: str) -> Iterator[str]:
    """The file's lines. Reading stops within one that is beyond the limit."""
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), ""
    try:
        chunks, _ = webencodings.iter_decode(iter(lambda: file.read(2**20), b""), "utf-8", "strict")
        for chunk in chunks:
            rest, *later = newlines.decode(chunk).split("\n")
            line += rest
            for start in later:
                yield line
                line = start
            if len(line) > MAX_LINE_CHARS:
                break
    except UnicodeDecodeError as error:
        raise Invalid(
            f"{name} is not valid {error.encoding.upper()} text. "
            "Use the file as timetravel wrote it, or save it as UTF-8."
        ) from None
    yield line


def lines_at(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            yield from lines_in(file, str(path))
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror or error}.") from None


def _private_key() -> ECC.EccKey:
    """Load the signing key.

    Never cache it: a key that lives until exit outlives its C library, and Python crashes.
    """
    if not (name := conf.current().audit.signing_key):
        seed = salted_hmac("timetravel.audit", "sign", algorithm="sha256").digest()
        return eddsa.import_private_key(seed)
    path = conf.config_path().parent / Path(name).expanduser()
    try:
        key = ECC.import_key(webencodings.decode(path.read_bytes(), "utf-8")[0])
    except OSError as error:
        raise Invalid(f"audit.signing_key: {path} cannot be read: {error.strerror}.") from None
    except (ValueError, IndexError, TypeError):
        key = None
    if key is None or key.curve != "Ed25519" or not key.has_private():
        raise Invalid(f"audit.signing_key: {path} is not an Ed25519 private key in PEM form.")
    return key


def public_key() -> str:
    """This installation's public key, as 64 hexadecimal digits."""
    return _private_key().public_key().export_key(format="raw").hex()


def read_key(text: str) -> str:
    """Check a public key that a person gave, and return its usual spelling."""
    try:
        key = bytes.fromhex(text)
        if len(key) == 32 and eddsa.import_public_key(key):
            return key.hex()
    except ValueError:
        pass
    raise Invalid(
        "That is not a public key: `timetravel audit key` prints one, as 64 hexadecimal digits.",
        field="key",
    )


def signed(fields: Line) -> Line:
    body = fields | {"at": timezone.now().isoformat(timespec="microseconds"), "key": public_key()}
    return body | {"signature": eddsa.new(_private_key(), "rfc8032").sign(canonical(body)).hex()}


def check_signature(fields: Line, what: str, trusted: Collection[str] = ()) -> str:
    """Check a signature, and return its key. With no trusted keys, any key passes."""
    if "signature" not in fields:
        raise Invalid(f"{what} is not signed.")
    body = {name: value for name, value in fields.items() if name != "signature"}
    try:
        key = read_key(fields["key"])
        verifier = eddsa.new(eddsa.import_public_key(bytes.fromhex(key)), "rfc8032")
        verifier.verify(canonical(body), bytes.fromhex(fields["signature"]))
    except (ValueError, TypeError, KeyError, Invalid):
        raise Invalid(f"{what} was altered: its signature does not match.") from None
    if trusted and key not in trusted:
        raise Invalid(f"{what} was signed with another key, {key}.")
    return key


@dataclass(frozen=True, slots=True)
class SavedHead:
    """The newest entry at some time. Kept elsewhere, it shows a trail cut short or rewritten."""

    seq: int
    hash: str
    at: str
    key: str

    def __str__(self) -> str:
        return f"the head that was signed at {self.at[:19].replace('T', ' ')} UTC"


def signed_head() -> Line:
    head = AuditHead.objects.get()
    return signed({"head": head.seq, "hash": head.hash})


def head_file_name(head: Line) -> str:
    """A head's file name. It has the hash, so a rewritten trail's head replaces no true one."""
    return f"head-{head['head']:012}-{head['hash'][:12]}.json"


def heads_folder() -> Path | None:
    name = conf.current().audit.heads_folder
    return conf.config_path().parent / Path(name).expanduser() if name else None


def save_head(folder: Path) -> Path:
    """Save the current head as a new file, so the folder may be one that allows no changes."""
    head = signed_head()
    path = folder / head_file_name(head)
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            draft = folder / f".{secrets.token_hex(8)}"
            draft.write_bytes(dump_line(head))
            draft.replace(path)
    except OSError as error:
        raise Invalid(f"A head cannot be saved in {folder}: {error.strerror}.") from None
    return path


def head_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("head-*.json"))


def read_heads(path: Path, trusted: Collection[str] = ()) -> list[SavedHead]:
    """The heads in a folder, in a file of heads, or at the end of an export."""
    files = head_files(path) if path.is_dir() else [path]
    return heads_among((line for file in files for line in lines_at(file)), str(path), trusted)


def heads_among(
    lines: Iterable[tuple[str, object]], name: str, trusted: Collection[str]
) -> list[SavedHead]:
    heads = []
    for where, line in lines:
        if isinstance(line, dict) and "head" in line:
            key = check_signature(line, where, trusted)
            if type(line["head"]) is not int:
                raise Invalid(f"{where} is not a head.")
            heads.append(SavedHead(line["head"], str(line.get("hash")), str(line.get("at")), key))
    if not heads:
        raise Invalid(f"{name} holds no signed head.")
    return heads
