"""A snapshot of the application's source files, as a process imported them.

It tells when the files have changed since. A process that is given one imports from it and not
from the disk, and so runs the same code as the process that took it, whenever it starts.
"""

import hashlib
import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import cache_from_source, decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .jobs import GraphSpec
from .versions import is_installed, is_own, own_sources, source_file

# Files of these kinds that a graph reads as it loads, such as its prompts, are watched too.
_TEXTS = (".txt", ".md", ".json", ".yaml", ".yml", ".toml", ".j2", ".jinja", ".jinja2", ".prompt")


@dataclass(slots=True)
class Snapshot:
    modules: dict[str, tuple[str, bytes]] = field(default_factory=dict, repr=False)  # path, source
    digests: dict[str, str] = field(default_factory=dict)  # of every watched file, by path
    # By graph: the paths of its files, and its `versions.code_version`.
    files: dict[str, set[str]] = field(default_factory=dict)
    codes: dict[str, dict[str, Any]] = field(default_factory=dict)

    def changes(self) -> dict[str, str]:
        """The files that now differ, each with its present digest, which is empty if it is gone."""
        now = {path: _digest_on_disk(path) for path in self.digests}
        return {path: digest for path, digest in now.items() if digest != self.digests[path]}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_on_disk(path: str) -> str:
    try:
        stat = os.stat(path)
        return _digest_of_file(path, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size)
    except OSError:
        return ""


@lru_cache(maxsize=20_000)
def _digest_of_file(path: str, *stat: int) -> str:
    """`stat` is part of the cache's key, so that a file is read only after it was written."""
    return _digest(Path(path).read_bytes())


class Importer:
    """Imports the application's modules from a snapshot, to which it adds those that it lacks."""

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self._specs: dict[str, GraphSpec] = {}
        self._imported: list[str] = []
        self._opened: list[str] | None = None

    def install(self) -> None:
        """For the life of the process, since a node may import as it runs."""
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._note_opening)

    @contextmanager
    def loading(self, spec: GraphSpec) -> Iterator[None]:
        """Notes a graph's files, also if it fails to load: a change to them may be its cure."""
        self._specs[spec.name], self._imported, self._opened = spec, [], []
        try:
            yield
        finally:
            opened, self._opened = self._opened, None
            # Another graph may have imported its module already.
            holders = [name for name in self.snapshot.modules if self._defines(name, spec)]
            files = self.snapshot.files.setdefault(spec.name, set())
            for name, (file, source) in own_sources([*self._imported, *holders], spec).items():
                files.add(self._keep(name, str(file), source))
            for path in (path for path in opened if not is_installed(Path(path))):
                if digest := _digest_on_disk(path):
                    self.snapshot.digests.setdefault(path, digest)
                    files.add(path)

    def _defines(self, name: str, spec: GraphSpec) -> bool:
        places = [target.rpartition(":")[0] for target in (spec.target, spec.context_hook)]
        paths = [str((Path(spec.root) / place).resolve()) for place in places]
        return name in places or self.snapshot.modules[name][0] in paths

    def _keep(self, name: str, path: str, source: bytes) -> str:
        path, source = self.snapshot.modules.setdefault(name, (path, source))
        self.snapshot.digests.setdefault(path, _digest(source))
        return path

    def _note_opening(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._opened is not None:
            path, _, flags = arguments
            if str(path).endswith(_TEXTS) and not flags & (os.O_WRONLY | os.O_RDWR):
                self._opened.append(os.path.abspath(path))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.snapshot.modules:
            others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
            found = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
            file = source_file(found)
            if found is None or file is None or type(found.loader) is not SourceFileLoader:
                return found
            if not any(is_own(name, file, spec) for spec in self._specs.values()):
                return found
            self._keep(name, str(file), file.read_bytes())
        self._imported.append(name)
        origin, source = self.snapshot.modules[name]
        return spec_from_file_location(name, origin, loader=_Loader(name, origin, source))


class _Loader(SourceFileLoader):
    """Loads a module from given source, whatever its file holds by now."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType | None:
        # LangGraph reads a node's source to find its subgraphs, and tracebacks quote it.
        with suppress(SyntaxError, UnicodeDecodeError):
            lines = decode_source(self._source).splitlines(keepends=True)
            linecache.cache[self.path] = len(self._source), None, lines, self.path
        if self._is_cached():
            return super().get_code(fullname)
        return self.source_to_code(self._source, self.path)

    def _is_cached(self) -> bool:
        """Python's own check of a .pyc misses an edit that keeps the size, within one second."""
        try:
            newer = os.stat(cache_from_source(self.path)).st_mtime > os.stat(self.path).st_ctime
            return newer and Path(self.path).read_bytes() == self._source
        except OSError:
            return False
