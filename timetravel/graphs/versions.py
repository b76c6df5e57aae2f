"""Which version of a graph's code is loaded: its git commit, and a digest of its source."""

import ast
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from .jobs import GraphSpec

# For images that are built without their .git folder.
COMMIT_VARIABLE = "TIMETRAVEL_CODE_COMMIT"


def code_version(module: ModuleType, spec: GraphSpec) -> dict[str, Any]:
    """`commit` and `dirty` are None where git does not know the file."""
    file = _file_of(module)
    if file is None:
        return {"commit": os.environ.get(COMMIT_VARIABLE) or None, "dirty": None, "digest": None}
    commit, dirty = _git_state(file)
    folders = [Path(folder).resolve() for folder in (spec.root, *spec.dependencies)]
    digest = hashlib.sha256()
    for name, source in sorted(_own_sources(module, file, folders).items()):
        digest.update(f"{name}\0{len(source)}\0".encode() + source)
    commit = commit or os.environ.get(COMMIT_VARIABLE) or None
    return {"commit": commit, "dirty": dirty, "digest": digest.hexdigest()[:16]}


def _file_of(module: ModuleType | None) -> Path | None:
    name = getattr(module, "__file__", None)
    return Path(name).resolve() if isinstance(name, str) and name.endswith(".py") else None


def _own_sources(first: ModuleType, home: Path, folders: list[Path]) -> dict[str, bytes]:
    """The graph's module, and those of its project that it imports, however indirectly."""

    def own(file: Path) -> bool:
        if "site-packages" in file.parts or "dist-packages" in file.parts:
            return file == home or (bool(first.__package__) and file.is_relative_to(home.parent))
        return any(map(file.is_relative_to, [home.parent, *folders]))

    sources: dict[str, bytes] = {}
    waiting: list[ModuleType | None] = [first]
    while waiting:
        module = waiting.pop()
        file = _file_of(module)
        if module is None or file is None or module.__name__ in sources or not own(file):
            continue
        try:
            source = sources[module.__name__] = file.read_bytes().replace(b"\r\n", b"\n")
            waiting += map(sys.modules.get, _imports(ast.parse(source), module.__package__))
        except (OSError, SyntaxError, ValueError, ImportError):
            continue
    return sources


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    """Not those inside functions: whether they are loaded yet depends on what has run."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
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
