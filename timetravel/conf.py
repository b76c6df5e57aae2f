"""The environment and `timetravel.toml`. `docs/configuration.md` describes each setting."""

import codecs
import os
import tomllib
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_origin

from .errors import Invalid

Section = TypeVar("Section", "SourceConfig", "GraphConfig", "Config")


@dataclass(frozen=True)
class SourceConfig:
    path: str = ""
    url_env: str = ""
    schema: str = ""
    graph: str = ""
    read_only: bool = False
    follow_deletions: bool = False
    index_encrypted: bool = False
    key_paths: list[str] = field(default_factory=list)
    interrupt_before: list[str] = field(default_factory=list)
    interrupt_after: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class GraphConfig:
    path: str = ""
    context: str = ""


@dataclass(frozen=True)
class Config:
    """Periods are in seconds."""

    langgraph_json: str = ""
    workers: int = 2
    run_timeout: float = 300
    load_timeout: float = 60
    stop_grace: float = 10
    lease: float = 15
    quiet_period: float = 60
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    graphs: dict[str, GraphConfig] = field(default_factory=dict)


def home() -> Path:
    return Path(os.environ.get("TIMETRAVEL_HOME") or ".timetravel").expanduser().absolute()


def make_home() -> Path:
    folder = home()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Invalid(f"The data folder {folder} cannot be made: {error.strerror}.") from None
    return folder


def read_only() -> bool:
    return os.environ.get("TIMETRAVEL_READ_ONLY", "").lower() in ("1", "true", "yes")


def config_path() -> Path:
    return Path(os.environ.get("TIMETRAVEL_CONFIG") or "timetravel.toml").expanduser().absolute()


@cache
def current() -> Config:
    path = config_path()
    if path.exists() or os.environ.get("TIMETRAVEL_CONFIG"):
        return read_config(path)
    return Config()


def read_config(path: Path) -> Config:
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        data = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
        sources, graphs = _table(data, "sources"), _table(data, "graphs")
        data["sources"] = {
            name: _section(SourceConfig, _table(sources, name), f"sources.{name}.")
            for name in sources
        }
        data["graphs"] = {
            name: _section(GraphConfig, _table(graphs, name), f"graphs.{name}.") for name in graphs
        }
        return _section(Config, data, "")
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, Invalid) as error:
        raise Invalid(f"{path}: {error}") from None


def _table(data: dict[str, Any], name: str) -> dict[str, Any]:
    table = data.get(name, {})
    if not isinstance(table, dict):
        raise Invalid(f"{name} must be a table.")
    return table


def _section(kind: type[Section], data: dict[str, Any], prefix: str) -> Section:
    declared: dict[str, Any] = {item.name: item.type for item in fields(kind)}
    for name, value in data.items():
        if name not in declared:
            close = get_close_matches(name, declared, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Known: {', '.join(declared)}."
            raise Invalid(f"{prefix}{name} is not a setting. {hint}")
        wanted = get_origin(declared[name]) or declared[name]
        if wanted in (int, float):
            if type(value) not in (int, wanted) or not 0 < value < 10**7:
                raise Invalid(f"{prefix}{name} must be a positive number, without quotes.")
        elif not isinstance(value, wanted) or (
            wanted is list and not all(isinstance(item, str) for item in value)
        ):
            words = {str: "text", bool: "true or false", list: "a list of names"}
            raise Invalid(f"{prefix}{name} must be {words[wanted]}.")
    return kind(**data)
