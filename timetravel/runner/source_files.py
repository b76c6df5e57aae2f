"""The application's source files: which version is loaded, and a snapshot of them as imported.

The snapshot tells when the files have changed since. A process that is given one imports from it
and not from the disk, and so runs the same code as the process that took it, whenever it starts.
"""

import ast
import hashlib
import linecache
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, decode_source, resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .protocol.jobs import GraphSpec
from .protocol.specs import Snapshot, content_digest, digest_on_disk

# For images that are built without their .git folder.
COMMIT_VARIABLE = "TIMETRAVEL_CODE_COMMIT"
_NOT_THE_APPLICATIONS = (
    Path(sysconfig.get_path("stdlib")).resolve(),
    Path(__file__).resolve().parents[1],
)
# Files of these kinds that a graph reads as it loads, such as its prompts, are watched too.
_TEXTS = (".txt", ".md", ".json", ".yaml", ".yml", ".toml", ".j2", ".jinja", ".jinja2", ".prompt")


def code_version(modules: list[ModuleType], spec: GraphSpec) -> dict[str, Any]:
    """The git commit and a source digest of the graph's module, which comes first, and its hook's.

    `commit` and `dirty` are None where git does not know the file.
    """
    file = _source_file(modules[0].__spec__)
    if file is None:
        return {"commit": os.environ.get(COMMIT_VARIABLE) or None, "dirty": None, "digest": None}
    commit, dirty = _git_state(file)
    digest = hashlib.sha256()
    for name, (_, source) in sorted(_own_sources((m.__name__ for m in modules), spec).items()):
        source = source.replace(b"\r\n", b"\n")
        digest.update(f"{name}\0{len(source)}\0".encode() + source)
    commit = commit or os.environ.get(COMMIT_VARIABLE) or None
    return {"commit": commit, "dirty": dirty, "digest": digest.hexdigest()[:16]}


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
            for name, (file, source) in _own_sources([*self._imported, *holders], spec).items():
                files.add(self._keep(name, str(file), source))
            for path in (path for path in opened if not _is_installed(Path(path))):
                if digest := digest_on_disk(path):
                    self.snapshot.digests.setdefault(path, digest)
                    files.add(path)

    def _defines(self, name: str, spec: GraphSpec) -> bool:
        places = [target.rpartition(":")[0] for target in (spec.target, spec.context_hook)]
        paths = [str((Path(spec.root) / place).resolve()) for place in places]
        return name in places or self.snapshot.modules[name][0] in paths

    def _keep(self, name: str, path: str, source: bytes) -> str:
        path, source = self.snapshot.modules.setdefault(name, (path, source))
        self.snapshot.digests.setdefault(path, content_digest(source))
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
            file = _source_file(found)
            if found is None or file is None or type(found.loader) is not SourceFileLoader:
                return found
            if not any(_is_own(name, file, spec) for spec in self._specs.values()):
                return found
            self._keep(name, str(file), file.read_bytes())
        self._imported.append(name)
        origin, source = self.snapshot.modules[name]
        return spec_from_file_location(name, origin, loader=_Loader(name, origin, source))


def _source_file(module: ModuleSpec | None) -> Path | None:
    origin = module.origin if module else None
    return Path(origin).resolve() if origin and origin.endswith(".py") else None


def _is_installed(file: Path) -> bool:
    """Whether the file belongs to Python, to timetravel or to an installed package."""
    packaged = "site-packages" in file.parts or "dist-packages" in file.parts
    return packaged or any(map(file.is_relative_to, _NOT_THE_APPLICATIONS))


def _is_own(name: str, file: Path, spec: GraphSpec) -> bool:
    """Whether a module is the application's. An installed one is, if it is beside the graph's."""
    if not _is_installed(file):
        return True
    for target in filter(None, (spec.target, spec.context_hook)):
        place = target.rpartition(":")[0]
        if place.endswith(".py"):
            if file.parent == (Path(spec.root) / place).resolve().parent:
                return True
        elif f"{name}.".startswith(f"{place.rpartition('.')[0] or place}."):
            return True
    return False


def _own_sources(names: Iterable[str], spec: GraphSpec) -> dict[str, tuple[Path, bytes]]:
    """The files of these modules, and of the application's that they import, however indirectly.

    Imports inside functions count too, whether or not they have been made yet.
    """
    sources: dict[str, tuple[Path, bytes]] = {}
    waiting, seen = list(names), set[str]()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        module = _find(name)
        file = _source_file(module)
        if module is None or file is None or not _is_own(name, file, spec):
            continue
        try:
            sources[name] = file, file.read_bytes()
            waiting += [module.parent or "", *_imports(ast.parse(sources[name][1]), module.parent)]
        except (OSError, SyntaxError, ValueError, ImportError):
            continue
    return sources


def _find(name: str) -> ModuleSpec | None:
    """Where a module is. Unlike `importlib.util.find_spec`, it imports no package to tell."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    package = name.rpartition(".")[0]
    folders = getattr(_find(package), "submodule_search_locations", None) if package else sys.path
    try:
        return PathFinder.find_spec(name, list(folders)) if name and folders else None
    except KeyError:  # a namespace package inside one that is not imported
        return None


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif not isinstance(node, ast.expr):
            yield from _imports(node, package)


def _git_state(file: Path) -> tuple[str | None, bool | None]:
    def git(*arguments: str) -> list[str]:
        command = ["git", "--no-optional-locks", "-C", str(file.parent), *arguments]
        done = subprocess.run(command, capture_output=True, timeout=10, check=True)
        return done.stdout.decode(errors="replace").splitlines()

    try:
        git("ls-files", "--error-unmatch", "--", file.name)
        status = git("status", "--porcelain=v2", "--branch", "--untracked-files=no")
    except (OSError, subprocess.SubprocessError):
        return None, None
    commit = next((line.split()[2] for line in status if line.startswith("# branch.oid")), "")
    return commit if commit.isalnum() else None, any(line[:1] != "#" for line in status)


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
        """Whether the .pyc is of this source. Python's check misses a quick, same-size edit."""
        try:
            newer = os.stat(cache_from_source(self.path)).st_mtime > os.stat(self.path).st_ctime
            return newer and Path(self.path).read_bytes() == self._source
        except OSError:
            return False
