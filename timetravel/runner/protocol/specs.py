"""Where a graph's code is, the interpreter that runs it, and a snapshot of its files.

No graph code is imported.
"""

import hashlib
import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from timetravel.errors import Invalid

from .jobs import GraphSpec

# "live" covers decisions and live actions, and "experiments" covers cases too.
Ability = Literal["live", "experiments"]


def spec_from_target(text: str, root: Path) -> GraphSpec:
    """From "module:attr" or "file.py:attr", which "name=" may precede."""
    name, equals, target = text.strip().partition("=")
    if not equals or any(mark in name for mark in "/\\:"):
        name, target = "", text.strip()
    _, attribute = split_target(target)
    return GraphSpec(name.strip() or attribute, target.strip(), str(root.resolve()))


def split_target(target: str) -> tuple[str, str]:
    """The file or module, and the attribute. A Windows drive has a colon too."""
    place, _, attribute = target.strip().rpartition(":")
    if not place or not all(part.isidentifier() for part in attribute.split(".")):
        raise Invalid(f'{target!r} is not of the form "file.py:attr" or "module:attr".')
    return place, attribute


def is_javascript(target: str) -> bool:
    suffixes = (".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx")
    return target.endswith(suffixes) or target.rpartition(":")[0].endswith(suffixes)


@dataclass(frozen=True, slots=True)
class Interpreter:
    """What a runner says about the Python that it runs in."""

    path: str
    python: str  # its version
    packages: dict[str, str]  # the versions of LangGraph, its savers and LangChain
    self_checked: bool = False  # they are not among the tested ones, so scratch graphs were run
    refusals: dict[Ability, str] = field(default_factory=dict)  # what is not safe here, and why

    @property
    def versions(self) -> str:
        packages = (f"{name} {version}" for name, version in self.packages.items())
        return ", ".join([f"Python {self.python}", *packages])

    @property
    def passed_self_check(self) -> bool:
        return self.self_checked and not self.refusals


@dataclass(slots=True)
class Snapshot:
    """The application's source files, as one process imported them."""

    modules: dict[str, tuple[str, bytes]] = field(default_factory=dict, repr=False)  # path, source
    digests: dict[str, str] = field(default_factory=dict)  # of every watched file, by path
    # By graph: the paths of its files, and its `source_files.code_version`.
    files: dict[str, set[str]] = field(default_factory=dict)
    codes: dict[str, dict[str, Any]] = field(default_factory=dict)

    def changes(self) -> dict[str, str]:
        """The files that now differ, each with its present digest, which is empty if it is gone."""
        now = {path: digest_on_disk(path) for path in self.digests}
        return {path: digest for path, digest in now.items() if digest != self.digests[path]}


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_on_disk(path: str) -> str:
    try:
        stat = os.stat(path)
        return _digest_of_file(path, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size)
    except OSError:
        return ""


@lru_cache(maxsize=20_000)
def _digest_of_file(path: str, *stat: int) -> str:
    """`stat` is part of the cache's key, so that a file is read only after it was written."""
    return content_digest(Path(path).read_bytes())
