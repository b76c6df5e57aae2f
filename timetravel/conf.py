"""The environment and `timetravel.toml`. `docs/configuration.md` describes each setting."""

import codecs
import json
import os
import re
import tomllib
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from difflib import get_close_matches
from email.utils import parseaddr
from functools import cache
from pathlib import Path
from typing import Any, Literal, NewType, TypeVar, get_args, get_origin
from urllib.parse import urlsplit

from timetravel.conditions import check_condition
from timetravel.errors import Invalid

# MERGED: Reading TOML tables into dataclasses, with errors that name the setting at fault.
#
# A number must be positive, unless its default is 0, which stands for "off". A dataclass checks
# anything more in `__post_init__`, by raising `Invalid` with a message that starts with the
# setting.

Section = TypeVar("Section")
_WORDS = {str: "text", bool: "true or false"}


def read_section(kind: type[Section], data: Any, place: str = "") -> Section:
    assert is_dataclass(kind)
    declared, prefix = {item.name: item for item in fields(kind)}, f"{place}." if place else ""
    values = {}
    for name, value in _table(data, place).items():
        if name not in declared:
            close = get_close_matches(name, declared, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Known: {', '.join(declared)}."
            raise Invalid(f"{prefix}{name} is not a setting. {hint}")
        may_be_off = declared[name].default == 0
        values[name] = _value(declared[name].type, value, prefix + name, may_be_off)
    for name, item in declared.items():
        if name not in values and item.default is MISSING and item.default_factory is MISSING:
            raise Invalid(f"{prefix}{name} is missing.")
    try:
        return kind(**values)
    except Invalid as error:
        raise Invalid(f"{prefix}{error}") from None


def _table(data: Any, place: str) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise Invalid(f"{place} must be a table.")
    return data


def _value(kind: Any, value: Any, place: str, may_be_off: bool = False) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        return read_section(kind, value, place)
    if origin is dict:
        found = _table(value, place).items()
        return {name: _value(parts[1], item, f"{place}.{name}") for name, item in found}
    if origin is list:
        names = parts[0] is str
        if not isinstance(value, list) or (names and not all(isinstance(i, str) for i in value)):
            raise Invalid(f"{place} must be a list{' of names' * names}.")
        return [_value(parts[0], item, f"{place}[{at}]") for at, item in enumerate(value, 1)]
    if kind in (int, float):
        if type(value) not in (int, kind) or not (0 < value < 10**9 or (may_be_off and not value)):
            whole = " whole" * (kind is int and isinstance(value, float))
            raise Invalid(f"{place} must be a positive{whole} number, without quotes.")
    elif kind in _WORDS and not isinstance(value, kind):
        raise Invalid(f"{place} must be {_WORDS[kind]}.")
    return value


# MERGED: The `[delivery]` table: where notifications and outcomes are sent.

SECURITY_PORTS = {"starttls": 587, "tls": 465, "none": 25}


def is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        whole = parts.port != 0 and bool(parts.hostname) and "@" not in parts.netloc
    except ValueError:
        return False
    plain = url.isascii() and url.isprintable() and " " not in url
    return whole and plain and parts.scheme in ("http", "https")


def _check_mailbox(setting: str, text: str) -> None:
    local, _, domain = parseaddr(text)[1].partition("@")
    if not (local and domain and text.isprintable()):
        raise Invalid(f"{setting} holds {text!r}, which is not an email address.")


@dataclass(frozen=True)
class WebhookConfig:
    url: str = ""
    url_env: str = ""  # for an address that is itself a secret
    secret_env: str = ""

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.url_env):
            raise Invalid("url or url_env is needed, and only one of them.")
        if self.url and not is_web_address(self.url):
            raise Invalid("url must be an http:// or https:// address with no password in it.")
        if not self.secret_env:
            raise Invalid("secret_env is missing. It names the variable with the signing secret.")


@dataclass(frozen=True)
class ChannelConfig(WebhookConfig):
    """One of: mailboxes, a signed webhook, or the variable that holds Apprise URLs."""

    email: list[str] = field(default_factory=list)
    apprise_env: str = ""

    def __post_init__(self) -> None:
        hook = self.url or self.url_env or self.secret_env
        if sum(map(bool, (self.email, hook, self.apprise_env))) != 1:
            raise Invalid("email, url or apprise_env is needed, and only one of them.")
        if hook:
            super().__post_init__()
        for mailbox in self.email:
            _check_mailbox("email", mailbox)


@dataclass(frozen=True)
class SmtpConfig:
    host: str = ""
    port: int = 0  # by default, the usual one for `security`
    security: str = "starttls"
    sender: str = ""
    user: str = ""
    password_env: str = ""

    def __post_init__(self) -> None:
        if self.security not in SECURITY_PORTS:
            raise Invalid(f"security must be one of {', '.join(SECURITY_PORTS)}.")
        if self.port > 65535:
            raise Invalid("port must be at most 65535.")
        if self.host and not self.sender:
            raise Invalid("sender is missing. It is the address that mail comes from.")
        if self.sender:
            _check_mailbox("sender", self.sender)
        if bool(self.user) != bool(self.password_env):
            raise Invalid("user and password_env go together.")


@dataclass(frozen=True)
class DeliveryConfig:
    channels: dict[str, ChannelConfig] = field(default_factory=dict)
    applications: dict[str, WebhookConfig] = field(default_factory=dict)  # by source name
    smtp: SmtpConfig = field(default_factory=SmtpConfig)
    timeout: float = 10
    attempts: int = 16
    keep_days: float = 30
    # How long an application may leave a decision untaken, or stay silent once it took it.
    hand_over_timeout: float = 120

    def __post_init__(self) -> None:
        for name, channel in self.channels.items():
            if channel.email and not self.smtp.host:
                raise Invalid(f"smtp.host is missing, and channels.{name} sends email.")


# MERGED: The `[audit]` table: sealing, and saving signed heads.


@dataclass(frozen=True)
class AuditConfig:
    """Periods are in seconds, and paths start from the folder of `timetravel.toml`."""

    seal_interval: float = 60
    heads_folder: str = ""
    head_interval: float = 3600
    signing_key: str = ""  # a PEM file; by default the key is derived from the secret key
    # Sources whose application deletes checkpoints, or resumes and edits threads, by design.
    expect_deletions: list[str] = field(default_factory=list)
    expect_outside: list[str] = field(default_factory=list)


# MERGED: The `[experiments]` table: limits, and what an experiment may call unasked.


@dataclass(frozen=True)
class ExperimentsConfig:
    per_thread: int = 50
    # Of their own, so that no experiment can keep a decision waiting.
    workers: int = 2
    timeout: float = 120
    max_timeout: float = 3600
    step_limit: int = 100
    guarded_nodes: list[str] = field(default_factory=list)
    safe_nodes: list[str] = field(default_factory=list)
    safe_tools: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.timeout > self.max_timeout:
            raise Invalid(f"timeout must not be more than max_timeout, {self.max_timeout:g}.")


# MERGED: The `[health]` table: a threshold for each figure, and who is told when one is crossed.

WINDOWS = ("3h", "24h", "7d", "90d")
THRESHOLDS = (
    *("save_ms", "restore_percent", "growth_percent", "conflict_percent"),
    *("failing_sources", "sync_lag", "queue_depth", "queue_age", "time_to_decision", "run_wait"),
    *("failed_runs", "node_errors", "node_time", "thread_mb"),
)


@dataclass(frozen=True)
class HealthConfig:
    save_ms: float = 50
    restore_percent: float = 99.99
    growth_percent: float = 5
    conflict_percent: float = 0.1
    failing_sources: int = 1
    sync_lag: float = 300
    queue_depth: int = 0
    queue_age: float = 0
    time_to_decision: float = 0
    run_wait: float = 300
    failed_runs: int = 0
    node_errors: int = 0
    node_time: float = 0
    thread_mb: float = 0
    # A few threads double a smaller archive, so its growth says nothing.
    growth_from_mb: float = 10

    window: str = "24h"
    notify: list[str] = field(default_factory=list)
    mute: list[str] = field(default_factory=list)
    # How long a figure must stay across its threshold, or back within it, before anyone is told.
    sustain: float = 120
    calm: float = 900

    def __post_init__(self) -> None:
        for name in ("restore_percent", "conflict_percent"):
            if getattr(self, name) >= 100:
                raise Invalid(f"{name} must be below 100.")
        if self.window not in WINDOWS:
            raise Invalid(f"window must be one of {', '.join(WINDOWS)}.")
        if unknown := set(self.mute) - set(THRESHOLDS):
            raise Invalid(f"mute holds {min(unknown)!r}. Known: {', '.join(THRESHOLDS)}.")


# MERGED: The `[sign_in]` table: throttling and single sign-on.

PERSON_ROLES = ("viewer", "reviewer", "engineer", "operator", "auditor", "admin")


@dataclass(frozen=True)
class RoleRule:
    role: str
    group: str = ""
    email: str = ""  # one address, or "@example.com"
    source: str = ""

    def __post_init__(self) -> None:
        if self.role not in PERSON_ROLES:
            raise Invalid(f"role must be one of {', '.join(PERSON_ROLES)}.")
        if not self.group and not self.email:
            raise Invalid("group or email must say who gets the role.")
        if self.email and self.email.count("@") != 1:
            raise Invalid('email must be an address, or a domain such as "@example.com".')


@dataclass(frozen=True)
class OidcConfig:
    issuer: str = ""
    client_id: str = ""
    client_secret_env: str = "TIMETRAVEL_OIDC_SECRET"
    label: str = "single sign-on"
    scopes: list[str] = field(default_factory=lambda: ["profile", "email"])
    name_claim: str = "preferred_username"
    groups_claim: str = "groups"
    verified_claim: str = "email_verified"
    session: float = 12 * 3600
    roles: list[RoleRule] = field(default_factory=list)

    def __post_init__(self) -> None:
        if (self.client_id or self.roles) and not self.issuer:
            raise Invalid("issuer is missing.")
        if self.issuer and not self.client_id:
            raise Invalid("client_id is missing.")
        if self.issuer and not _is_safe(self.issuer):
            raise Invalid("issuer must be an https:// URL of at most 255 characters.")


def _is_safe(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    local = parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
    return len(url) <= 255 and bool(parts.hostname) and (parts.scheme == "https" or local)


@dataclass(frozen=True)
class SignInConfig:
    """Each limit is of failures within `lock_period` seconds, and locks for as long."""

    attempts: int = 5  # at one name from one address
    attempts_per_address: int = 20
    attempts_per_name: int = 50
    lock_period: float = 900
    oidc: OidcConfig = field(default_factory=OidcConfig)


def proxies() -> int:
    """How many proxies of the operator's own stand between a browser and this server."""
    text = os.environ.get("TIMETRAVEL_PROXIES", "").strip() or "0"
    if not (text.isdecimal() and len(text) == 1):
        raise Invalid("TIMETRAVEL_PROXIES must be the number of proxies in front, from 0 to 9.")
    return int(text)


# MERGED: The `[masking]` table: what is hidden besides the usual secrets, and who may reveal it.


@dataclass(frozen=True)
class MaskRules:
    fields: list[str] = field(default_factory=list)  # paths, such as "customer.ssn"
    patterns: list[str] = field(default_factory=list)
    readable: list[str] = field(default_factory=list)  # paths that only look like secrets

    def __post_init__(self) -> None:
        for setting, paths in (("fields", self.fields), ("readable", self.readable)):
            for path in paths:
                if re.search(r"[\[\]$]", path) or not all(map(str.strip, path.split("."))):
                    raise Invalid(
                        f"{setting} has {path!r}, which is not a path. Join names with dots, as in "
                        '"cards.number", which covers every item if `cards` is a list.'
                    )
        for pattern in self.patterns:
            _check_pattern(pattern)


def _check_pattern(pattern: str) -> None:
    if "\b" in pattern:
        raise Invalid(f"patterns has {pattern!r}, with a backspace. Put it in single quotes.")
    try:
        matches_nothing = re.fullmatch(pattern, "")
    except (re.error, OverflowError) as error:
        raise Invalid(f"patterns has {pattern!r}, which is not valid: {error}.") from None
    if matches_nothing:
        raise Invalid(f"patterns has {pattern!r}, which matches empty text.")


@dataclass(frozen=True)
class MaskingConfig(MaskRules):
    sources: dict[str, MaskRules] = field(default_factory=dict)
    reveal_roles: list[str] = field(default_factory=lambda: ["admin"])
    reveal_period: float = 300

    def __post_init__(self) -> None:
        super().__post_init__()
        for role in self.reveal_roles:
            if role not in PERSON_ROLES:
                known = ", ".join(PERSON_ROLES)
                raise Invalid(f"reveal_roles has {role!r}. Choose from {known}.")


# MERGED: The `[queues.NAME]` and `[[buttons]]` tables. `docs/reviewing.md` describes each setting.

VERDICTS = ("approve", "reject")


@dataclass(frozen=True)
class QueueConfig:
    """A review joins the first queue that it matches. Periods count from then, in seconds."""

    title: str = ""
    sources: list[str] = field(default_factory=list)
    graphs: list[str] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    when: str = ""
    for_end_user: bool = False

    reviewers: list[str] = field(default_factory=list)
    instructions: str = ""
    notify: list[str] = field(default_factory=list)

    editable: list[str] = field(default_factory=lambda: ["*"])
    require_reason: bool = False
    two_approvals_when: str = ""

    deadline: float = 0
    escalate_after: float = 0
    escalate_to: list[str] = field(default_factory=list)
    escalate_notify: list[str] = field(default_factory=list)
    default_after: float = 0
    default: str = ""
    default_answer: Any = None

    def __post_init__(self) -> None:
        check_condition("when", self.when)
        check_condition("two_approvals_when", self.two_approvals_when)
        _check_verdict("default", self.default)
        _check_json("default_answer", self.default_answer)
        defaults = bool(self.default) + (self.default_answer is not None)
        if defaults != bool(self.default_after):
            raise Invalid("default_after goes with exactly one of default and default_answer.")
        if (self.escalate_to or self.escalate_notify) and not self.escalate_after:
            raise Invalid("escalate_after is missing, so nothing would ever be escalated.")
        if self.for_end_user and (self.default_after or self.deadline or self.escalate_after):
            raise Invalid("for_end_user takes no deadline: nobody here answers those questions.")


@dataclass(frozen=True)
class ButtonConfig:
    """One named answer to the questions of a graph, a node, or both."""

    label: str
    answer: Any
    graph: str = ""
    node: str = ""
    means: str = ""

    def __post_init__(self) -> None:
        _check_verdict("means", self.means)
        _check_json("answer", self.answer)


def _check_verdict(setting: str, value: str) -> None:
    if value and value not in VERDICTS:
        raise Invalid(f'{setting} must be "approve" or "reject".')


def _check_json(setting: str, value: Any) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise Invalid(f"{setting} must be JSON data. Put a date in quotes.") from None


# MERGED: The `[retention]` table. Nothing is removed until it is set.

# A number that may be 0.
Period = NewType("Period", float)
PRESET = "standard"
_LONGEST = 36_500


def _check_periods(section: object, *names: str) -> None:
    for name in names:
        value = getattr(section, name)
        if type(value) not in (int, float) or not 0 <= value <= _LONGEST:
            raise Invalid(f"{name} must be a number from 0 to {_LONGEST:,}, without quotes.")


@dataclass(frozen=True)
class StoreRetention:
    action: str
    after_days: Period = Period(7)

    def __post_init__(self) -> None:
        if self.action not in ("trim", "delete"):
            raise Invalid('action must be "trim" or "delete".')
        _check_periods(self, "after_days")


@dataclass(frozen=True)
class RetentionConfig:
    preset: str = ""
    thin_after_days: Period = Period(1)
    final_after_days: Period = Period(30)
    sources: list[str] = field(default_factory=list)
    stores: dict[str, StoreRetention] = field(default_factory=dict)
    compact_every_hours: Period = Period(24)

    def __post_init__(self) -> None:
        if self.preset not in ("", PRESET):
            raise Invalid(f'preset must be "{PRESET}", or left out.')
        _check_periods(self, "thin_after_days", "final_after_days", "compact_every_hours")
        if self.final_after_days < self.thin_after_days:
            raise Invalid("final_after_days must not be less than thin_after_days.")

    @property
    def on(self) -> bool:
        return bool(self.preset or self.stores)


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
