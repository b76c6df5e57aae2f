"""Builds timetravel-client from the dashboard's source: `timetravel.client` and what it imports."""

import ast
import re
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

PACKAGE = "timetravel"


class Version(MetadataHookInterface):
    """Gives this distribution the dashboard's version."""

    def update(self, metadata: dict[str, Any]) -> None:
        text = (source_folder(self.root) / PACKAGE / "__init__.py").read_text(encoding="utf-8")
        (metadata["version"],) = re.findall(r'^__version__ = "(.+)"$', text, re.MULTILINE)


class Modules(BuildHookInterface):
    """Puts the client's modules into a wheel or an sdist. An editable install needs no copy."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        top = source_folder(self.root)
        for path in (top / PACKAGE / "py.typed", *client_modules(top)):
            build_data["force_include"][str(path)] = path.relative_to(top).as_posix()


def source_folder(root: str) -> Path:
    """The folder that holds the package: this one in an sdist, and its parent in a checkout."""
    for folder in (Path(root), Path(root).resolve().parent):
        if (folder / PACKAGE / "client" / "__init__.py").is_file():
            return folder
    raise FileNotFoundError(
        "The client's source is in ../timetravel: install from a copy of the whole repository."
    )


def client_modules(top: Path) -> list[Path]:
    """The files of `timetravel.client`, and of each module of the package that they import."""
    found = list((top / PACKAGE / "client").rglob("*.py"))
    for path in found:  # which grows meanwhile
        package = ".".join(path.relative_to(top).parent.parts)
        # The client's `__init__` imports lazily what it shows to type checkers.
        lazy = path == top / PACKAGE / "client" / "__init__.py"
        for name in _imports(ast.parse(path.read_bytes()), package, lazy):
            found += [file for file in _files(top, name) if file not in found]
    return sorted(found)


def _imports(node: ast.AST, package: str, lazy: bool) -> Iterator[str]:
    """The dotted names that the code imports, also in functions. Unless `lazy`, none for typing."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    else:
        typing = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in node.orelse if typing and not lazy else ast.iter_child_nodes(node):
            yield from _imports(child, package, lazy)


def _files(top: Path, name: str) -> Iterator[Path]:
    """The files of the package that importing this name runs."""
    parts = name.split(".")
    if parts[0] != PACKAGE:
        return
    for length in range(1, len(parts) + 1):
        stem = top.joinpath(*parts[:length])
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            # By the listing, since some file systems would take `Client.py` for `client.py`.
            if file.is_file() and file.name in (other.name for other in file.parent.iterdir()):
                yield file
