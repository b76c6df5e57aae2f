"""Signed heads. One that is kept elsewhere shows a trail that was cut short or rewritten."""

import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from timetravel import conf
from timetravel.errors import Invalid
from timetravel.models import AuditHead

from .lines import Line, dump_line, lines_at
from .signing import check_signature, signed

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
