"""Importing the application's code under the names that the application itself uses.

A checkpoint records each class by its module's name. A file that was imported under any other
name would define every class twice, and store names that its owner cannot load.
"""

import importlib
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from timetravel.errors import Invalid

from .jobs import GraphSpec
from .specs import is_javascript, split_target


def import_target(target: str, spec: GraphSpec) -> Any:
    module = import_module_of(target, spec)
    place, attribute = split_target(target)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise Invalid(f"{place} defines no {attribute!r}.") from None


def import_module_of(target: str, spec: GraphSpec) -> ModuleType:
    if is_javascript(target):
        raise Invalid(f"{target} is JavaScript: its threads can be read, but not edited or run.")
    place, _ = split_target(target)
    folders = [Path(folder).resolve() for folder in (spec.root, *spec.dependencies)]
    for folder in reversed(folders):
        _search_first(folder / "src")
        _search_first(folder)
    importlib.invalidate_caches()
    if place.endswith(".py") or "/" in place or "\\" in place:
        return _import_file((folders[0] / place.replace("\\", "/")).resolve(), folders)
    return importlib.import_module(place)


def _search_first(folder: Path) -> None:
    if folder.is_dir() and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_file(file: Path, folders: list[Path]) -> ModuleType:
    if not file.is_file():
        raise Invalid(f"There is no file {file}.")
    if file.suffix != ".py" or "." in file.stem:
        raise Invalid(f"Python cannot import {file}: its name must end in .py, with no other dot.")
    base = _import_root(file, folders)
    _search_first(base)
    if not _is_package(file.parent) and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # a script imports its neighbours by their bare names
    name = ".".join(file.relative_to(base).with_suffix("").parts).removesuffix(".__init__")
    module = importlib.import_module(name)
    found = getattr(module, "__file__", None)
    if not found or Path(found).resolve() != file:
        raise Invalid(
            f"{file} cannot be imported as {name!r}, which is already {found or 'built in'}: "
            "rename it or move it into a package."
        )
    return module


def _import_root(file: Path, folders: list[Path]) -> Path:
    if _is_package(file.parent):
        return next(folder for folder in file.parents if not _is_package(folder))
    roots = {root for folder in folders for root in (folder, folder / "src")}
    for folder in file.parents:
        if folder in roots:
            return folder
        if not folder.name.isidentifier():
            break
    return file.parent


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()
