"""Ed25519 signatures on JSON objects. Checking one takes only the public key."""

import codecs
import io
import json
import secrets
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from Crypto.PublicKey import ECC
from Crypto.Signature import eddsa
from django.utils import timezone
from django.utils.crypto import salted_hmac

from timetravel import conf
from timetravel.errors import Invalid
from timetravel.formats.json_input import unique_keys
from timetravel.models import AuditHead

# MERGED: Reading JSON Lines that somebody may have saved again, or altered.

Line = dict[str, Any]
MAX_LINE_CHARS = 256 * 2**20
_MAX_BLANK_LINES = 1000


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


def lines_in(file: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each line's value in a binary file, after the words that name its place."""
    buffer, last = io.BufferedReader(file), 0
    wide = buffer.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with io.TextIOWrapper(buffer, "utf-16" if wide else "utf-8-sig", "replace") as reader:
        for number, text in enumerate(iter(lambda: reader.readline(MAX_LINE_CHARS + 1), ""), 1):
            where = f"Line {number} of {name}"
            if len(text) > MAX_LINE_CHARS:
                raise Invalid(f"{where} is longer than the limit of {MAX_LINE_CHARS >> 20} MiB.")
            if number - last > _MAX_BLANK_LINES:
                raise Invalid(f"{where} follows {_MAX_BLANK_LINES:,} empty lines.")
            if text.strip():
                last = number
                yield where, parse(text, where)


def lines_at(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            yield from lines_in(file, str(path))
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror or error}.") from None


SIGNATURE_FIELDS = ("at", "key", "signature")


def _private_key() -> ECC.EccKey:
    """Never cache it: a key that lives until exit outlives its C library, and Python crashes."""
    if not (name := conf.current().audit.signing_key):
        seed = salted_hmac("timetravel.audit", "sign", algorithm="sha256").digest()
        return eddsa.import_private_key(seed)
    path = conf.config_path().parent / Path(name).expanduser()
    try:
        key = ECC.import_key(path.read_bytes().decode("utf-8-sig"))
    except OSError as error:
        raise Invalid(f"audit.signing_key: {path} cannot be read: {error.strerror}.") from None
    except (ValueError, IndexError, TypeError):
        key = None
    if key is None or key.curve != "Ed25519" or not key.has_private():
        raise Invalid(f"audit.signing_key: {path} is not an Ed25519 private key in PEM form.")
    return key


def public_key() -> str:
    """This installation's, as 64 hexadecimal digits."""
    return _private_key().public_key().export_key(format="raw").hex()


def read_key(text: str) -> str:
    """A public key as a person gave it."""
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
    """The key that signed. With no trusted keys, it is for the caller to tell a person which."""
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


# MERGED: Signed heads. One that is kept elsewhere shows a trail that was cut short or rewritten.

_PATTERN = "head-*.json"


@dataclass(frozen=True, slots=True)
class SavedHead:
    seq: int
    hash: str
    at: str
    key: str

    def __str__(self) -> str:
        return f"the head that was signed at {self.at[:19].replace('T', ' ')} UTC"


def signed_head() -> Line:
    head = AuditHead.objects.get()
    return signed({"head": head.seq, "hash": head.hash})


def file_name(head: Line) -> str:
    """With the hash in it, the head of a rewritten trail never takes the place of the true one."""
    return f"head-{head['head']:012}-{head['hash'][:12]}.json"


def heads_folder() -> Path | None:
    name = conf.current().audit.heads_folder
    return conf.config_path().parent / Path(name).expanduser() if name else None


def save_head(folder: Path) -> Path:
    """A new file for each head, so the folder may be one that allows no changes."""
    head = signed_head()
    path = folder / file_name(head)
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
    return sorted(folder.glob(_PATTERN))


def read_heads(path: Path, trusted: Collection[str] = ()) -> list[SavedHead]:
    """Those in a folder, in a file of heads, or at the end of an export."""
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
