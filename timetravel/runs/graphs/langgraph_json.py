"""Reading the graphs that a langgraph.json names, with their folders and their .env file."""

import io
import json
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from timetravel.errors import Invalid
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runner.protocol.specs import is_javascript, split_target


def read_langgraph_json(path: Path) -> list[GraphSpec]:
    try:
        config = json.loads(_read_text(path))
    except json.JSONDecodeError as error:
        raise Invalid(f"{path} is not valid JSON: {error.msg} on line {error.lineno}.") from None
    graphs = config.get("graphs") if isinstance(config, dict) else None
    if not isinstance(graphs, dict) or not graphs:
        raise Invalid(f'{path} names no graphs: it needs "graphs": {{"NAME": "./file.py:attr"}}.')
    root = path.resolve().parent
    folders = _local_folders(path, root, config.get("dependencies") or [])
    env = _environment(path, root, config.get("env") or {})
    return [
        GraphSpec(name, _target(path, name, entry), str(root), folders, dict(env))
        for name, entry in graphs.items()
    ]


def _target(path: Path, name: str, entry: Any) -> str:
    target = entry.get("path") if isinstance(entry, dict) else entry
    if not isinstance(target, str):
        raise Invalid(f'{path}: graph {name!r} must be "file.py:attr" or have that as its "path".')
    # A JavaScript entry may leave out the attribute; it fails alone, when it is loaded.
    if not is_javascript(target):
        try:
            split_target(target)
        except Invalid as error:
            raise Invalid(f"{path}: graph {name!r}: {error}") from None
    return target


def _local_folders(path: Path, root: Path, dependencies: Any) -> tuple[str, ...]:
    if not isinstance(dependencies, list) or not all(isinstance(d, str) for d in dependencies):
        raise Invalid(f'{path}: "dependencies" must be a list of folders and package names.')
    local = [name for name in dependencies if name.startswith(".") or Path(name).is_absolute()]
    folders = [(root / name.replace("\\", "/")).resolve() for name in local]
    return tuple(str(folder) for folder in folders if folder.is_dir())


def _environment(path: Path, root: Path, env: Any) -> dict[str, str]:
    if isinstance(env, str):
        file = root / env.replace("\\", "/")
        env = dotenv_values(stream=io.StringIO(_read_text(file))) if file.exists() else {}
    if not isinstance(env, dict):
        raise Invalid(f'{path}: "env" must be the path of a file, or names with their values.')
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in env.items()
        if value is not None
    }


def _read_text(path: Path) -> str:
    """Windows editors and shells save UTF-16, or UTF-8 with a byte order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Invalid(f"Cannot read {path}: save it as UTF-8.") from None
