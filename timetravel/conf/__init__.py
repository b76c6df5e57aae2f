"""The environment and `timetravel.toml`. `docs/configuration.md` describes each setting."""

import codecs
import os
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from timetravel.errors import Invalid

from .delivery import DeliveryConfig
from .evidence import AuditConfig
from .experiments import ExperimentsConfig
from .health import HealthConfig
from .masking import MaskingConfig
from .parsing import read_section
from .queues import ButtonConfig as ButtonConfig
from .queues import QueueConfig as QueueConfig
from .retention import RetentionConfig
from .signing_in import SignInConfig


@dataclass(frozen=True)
class SourceConfig:
    path: str = ""
    url_env: str = ""
    schema: str = ""
    graph: str = ""
    read_only: bool = False
    follow_deletions: bool = False
    index_encrypted: bool = False
    hand_over: bool = False
    key_paths: list[str] = field(default_factory=list)
    interrupt_before: list[str] = field(default_factory=list)
    interrupt_after: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class GraphConfig:
    path: str = ""
    context: str = ""
    context_defaults: list[str] = field(default_factory=list)
    invoke: Literal["", "sync", "async"] = ""

    def __post_init__(self) -> None:
        if self.invoke not in ("", "sync", "async"):
            raise Invalid('invoke must be "sync" or "async".')


@dataclass(frozen=True)
class Config:
    """Periods are in seconds."""

    langgraph_json: str = ""
    workers: int = 2
    overdue_after: float = 300
    run_timeout: float = 0
    load_timeout: float = 60
    stop_grace: float = 10
    lease: float = 15
    quiet_period: float = 60
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    graphs: dict[str, GraphConfig] = field(default_factory=dict)
    base_url: str = ""  # where people reach the dashboard, for links in notifications
    claim_period: float = 600
    queues: dict[str, QueueConfig] = field(default_factory=dict)
    buttons: list[ButtonConfig] = field(default_factory=list)
    delivery: DeliveryConfig = field(default_factory=DeliveryConfig)
    experiments: ExperimentsConfig = field(default_factory=ExperimentsConfig)
    audit: AuditConfig = field(default_factory=AuditConfig)
    retention: RetentionConfig = field(default_factory=RetentionConfig)
    masking: MaskingConfig = field(default_factory=MaskingConfig)
    health: HealthConfig = field(default_factory=HealthConfig)
    sign_in: SignInConfig = field(default_factory=SignInConfig)

    def __post_init__(self) -> None:
        for channel in self.health.notify:
            if channel not in self.delivery.channels:
                raise Invalid(f"health.notify: there is no table delivery.channels.{channel}.")
        for name, queue in self.queues.items():
            if name in ("", "-") or not name.isprintable():
                raise Invalid(f"{name!r} cannot be the name of a queue.")
            for channel in (*queue.notify, *queue.escalate_notify):
                if channel not in self.delivery.channels:
                    raise Invalid(f"queues.{name}: there is no table delivery.channels.{channel}.")


def home() -> Path:
    return Path(os.environ.get("TIMETRAVEL_HOME") or ".timetravel").expanduser().absolute()


def make_home() -> Path:
    folder = home()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Invalid(f"The data folder {folder} cannot be made: {error.strerror}.") from None
    return folder


def switch(variable: str) -> bool:
    """An environment variable that is on or off. These guard things, so none is guessed at."""
    text = os.environ.get(variable, "").strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("", "0", "false", "no", "off"):
        return False
    raise Invalid(f"{variable} must be 1 or 0.")


def read_only() -> bool:
    return switch("TIMETRAVEL_READ_ONLY")


def config_path() -> Path:
    return Path(os.environ.get("TIMETRAVEL_CONFIG") or "timetravel.toml").expanduser().absolute()


@cache
def current() -> Config:
    path = config_path()
    if path.exists() or os.environ.get("TIMETRAVEL_CONFIG"):
        return read_config(path)
    return Config()


def base_url() -> str:
    """Where links lead. A server puts its own address into the variable, unless that is set."""
    return current().base_url or os.environ.get("TIMETRAVEL_BASE_URL", "")


def read_config(path: Path) -> Config:
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        return read_section(Config, tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")))
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, Invalid) as error:
        raise Invalid(f"{path}: {error}") from None
