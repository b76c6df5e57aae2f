"""Which version of a graph's code is loaded: its git commit, and a digest of its source."""

import ast
import hashlib
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from .jobs import GraphSpec

# For images that are built without their .git folder.
COMMIT_VARIABLE = "TIMETRAVEL_CODE_COMMIT"
_NOT_THE_APPLICATIONS = (
    Path(sysconfig.get_path("stdlib")).resolve(),
    Path(__file__).resolve().parents[1],
)


def code_version(modules: list[ModuleType], spec: GraphSpec) -> dict[str, Any]:
    """Of the graph's module, which comes first, and its hook's.

    `commit` and `dirty` are None where git does not know the file.
    """
    file = source_file(modules[0].__spec__)
    if file is None:
        return {"commit": os.environ.get(COMMIT_VARIABLE) or None, "dirty": None, "digest": None}
    commit, dirty = _git_state(file)
    digest = hashlib.sha256()
    for name, (_, source) in sorted(own_sources((m.__name__ for m in modules), spec).items()):
        source = source.replace(b"\r\n", b"\n")
        digest.update(f"{name}\0{len(source)}\0".encode() + source)
    commit = commit or os.environ.get(COMMIT_VARIABLE) or None
    return {"commit": commit, "dirty": dirty, "digest": digest.hexdigest()[:16]}


def source_file(module: ModuleSpec | None) -> Path | None:
    origin = module.origin if module else None
    return Path(origin).resolve() if origin and origin.endswith(".py") else None


def is_installed(file: Path) -> bool:
    """Whether the file belongs to Python, to timetravel or to an installed package."""
    packaged = "site-packages" in file.parts or "dist-packages" in file.parts
    return packaged or any(map(file.is_relative_to, _NOT_THE_APPLICATIONS))


def is_own(name: str, file: Path, spec: GraphSpec) -> bool:
    """Whether a module is the application's. An installed one is, if it is beside the graph's."""
    if not is_installed(file):
        return True
    for target in filter(None, (spec.target, spec.context_hook)):
        place = target.rpartition(":")[0]
        if place.endswith(".py"):
            if file.parent == (Path(spec.root) / place).resolve().parent:
                return True
        elif f"{name}.".startswith(f"{place.rpartition('.')[0] or place}."):
            return True
    return False


def own_sources(names: Iterable[str], spec: GraphSpec) -> dict[str, tuple[Path, bytes]]:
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
        file = source_file(module)
        if module is None or file is None or not is_own(name, file, spec):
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
