"""The configuration: the tables of `timetravel.toml`, and the environment's variables.

A setting is a field of one of these models, and the manual must mention it. Periods are in seconds
unless their name says otherwise.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches
from email.utils import parseaddr
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

import webencodings
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    WrapValidator,
    model_validator,
)

from timetravel.conditions import evaluate
from timetravel.errors import Invalid

PERSON_ROLES = ("viewer", "reviewer", "engineer", "operator", "auditor", "admin")
WINDOWS = ("3h", "24h", "7d", "90d")
THRESHOLDS = (
    *("save_ms", "restore_percent", "growth_percent", "conflict_percent"),
    *("failing_sources", "sync_lag", "queue_depth", "queue_age", "time_to_decision", "run_wait"),
    *("failed_runs", "node_errors", "node_time", "thread_mb"),
)
SECURITY_PORTS = {"starttls": 587, "tls": 465, "none": 25}

_CHANNELS = "timetravel.monitoring.notifications.channels"
_PROBLEMS = {  # by the type of pydantic's error
    "missing": "is missing.",
    "string_type": "must be text.",
    "bool_type": "must be true or false.",
    "list_type": "must be a list.",
    "dict_type": "must be a table.",
    "model_type": "must be a table.",
}


class SectionError(ValueError):
    """A table's settings do not fit together. The message starts with a setting's name.

    The check of a single value raises a plain `ValueError`, whose message follows the name.
    """


class Section(BaseModel):
    """The base of every table. Nothing is coerced, and an unknown name is refused."""

    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, hide_input_in_errors=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, data: Any) -> Any:
        if isinstance(data, dict):
            require_known(data, [field.alias or name for name, field in cls.model_fields.items()])
        return data


T = TypeVar("T", bound=Section)


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    """Refuse the first name that is not a setting, and suggest the nearest that is."""
    for name in names:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Known: {', '.join(known)}."
            raise SectionError(f"{name} is not a setting. {hint}")


# Kinds of value


def _or_else(problem: str) -> WrapValidator:
    """Our own words for a type's error.

    The value stays as it was written. The audit trail holds digests of policies, which would
    change if 300 became 300.0.
    """

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            validate(value)
        except ValidationError as error:
            fraction = isinstance(value, float) and error.errors()[0]["type"] == "int_type"
            raise ValueError(_NOT_WHOLE if fraction else problem) from None
        return value

    return WrapValidator(check)


def _one_of(choices: Collection[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}.")
        return value

    return AfterValidator(check)


def _json_data(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("must be JSON data. Put a date in quotes.") from None
    return value


def _condition(text: str) -> str:
    try:
        if text:
            evaluate(text, {})
    except Invalid as error:
        raise ValueError(f"is not a condition: {error}") from None
    return text


def _paths(paths: list[str]) -> list[str]:
    for path in paths:
        if re.search(r"[\[\]$]", path) or not all(map(str.strip, path.split("."))):
            raise ValueError(
                f"has {path!r}, which is not a path. Join names with dots, as in "
                '"cards.number", which covers every item if `cards` is a list.'
            )
    return paths


def _patterns(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if "\b" in pattern:
            raise ValueError(f"has {pattern!r}, with a backspace. Put it in single quotes.")
        try:
            matches_nothing = re.fullmatch(pattern, "")
        except (re.error, OverflowError) as error:
            raise ValueError(f"has {pattern!r}, which is not valid: {error}.") from None
        if matches_nothing:
            raise ValueError(f"has {pattern!r}, which matches empty text.")
    return patterns


def check_mailbox(setting: str, text: str) -> None:
    local, _, domain = parseaddr(text)[1].partition("@")
    if not (local and domain and text.isprintable()):
        raise SectionError(f"{setting} holds {text!r}, which is not an email address.")


def _read_by(function: str) -> PlainValidator:
    """Validate with a function of the channels' module, which imports this one."""
    return PlainValidator(lambda table: resolve_name(f"{_CHANNELS}:{function}")(table))


_NOT_WHOLE = "must be a positive whole number, without quotes."
_NOT_POSITIVE = _or_else("must be a positive number, without quotes.")
_NOT_IN_RANGE = _or_else("must be a number from 0 to 36,500, without quotes.")

Number = Annotated[float, Field(gt=0, lt=10**9), _NOT_POSITIVE]
NumberOrOff = Annotated[float, Field(ge=0, lt=10**9), _NOT_POSITIVE]
Count = Annotated[int, Field(gt=0, lt=10**9), _NOT_POSITIVE]
CountOrOff = Annotated[int, Field(ge=0, lt=10**9), _NOT_POSITIVE]
Period = Annotated[float, Field(ge=0, le=36_500), _NOT_IN_RANGE]
Names = Annotated[list[str], _or_else("must be a list of names.")]
Paths = Annotated[Names, AfterValidator(_paths)]
Condition = Annotated[str, AfterValidator(_condition)]
JsonData = Annotated[Any, AfterValidator(_json_data)]
Meaning = Annotated[Literal["", "approve", "reject"], _or_else('must be "approve" or "reject".')]


# The tables


class SourceConfig(Section):
    """`[sources.NAME]`: a store to attach, or options for one that is attached."""

    path: str = ""
    url_env: str = ""
    server: str = ""
    api_key_env: str = ""
    headers_env: dict[str, str] = {}
    schema_name: str = Field("", alias="schema")  # pydantic has a `schema` of its own
    graph: str = ""
    read_only: bool = False
    follow_deletions: bool = False
    index_encrypted: bool = False
    hand_over: bool = False
    resume_as_own_user: bool = False
    key_paths: Names = []
    interrupt_before: Names = []
    interrupt_after: Names = []


class GraphConfig(Section):
    """`[graphs.NAME]`: where a graph is, and how it is called."""

    path: str = ""
    python: str = ""
    context: str = ""
    context_defaults: Names = []
    invoke: Annotated[Literal["", "sync", "async"], _or_else('must be "sync" or "async".')] = ""


class QueueConfig(Section):
    """`[queues.NAME]`. A review joins the first queue that it matches. Periods count from then."""

    title: str = ""
    sources: Names = []
    graphs: Names = []
    nodes: Names = []
    when: Condition = ""
    for_end_user: bool = False

    reviewers: Names = []
    instructions: str = ""
    notify: Names = []

    editable: Names = ["*"]
    require_reason: bool = False
    two_approvals_when: Condition = ""

    deadline: NumberOrOff = 0
    escalate_after: NumberOrOff = 0
    escalate_to: Names = []
    escalate_notify: Names = []
    default_after: NumberOrOff = 0
    default: Meaning = ""
    default_answer: JsonData = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        defaults = [given for given in (self.default, self.default_answer is not None) if given]
        if len(defaults) != (1 if self.default_after else 0):
            raise SectionError("default_after goes with exactly one of default and default_answer.")
        if (self.escalate_to or self.escalate_notify) and not self.escalate_after:
            raise SectionError("escalate_after is missing, so nothing would ever be escalated.")
        if self.for_end_user and (self.default_after or self.deadline or self.escalate_after):
            raise SectionError(
                "for_end_user takes no deadline: nobody here answers those questions."
            )
        return self


class ButtonConfig(Section):
    """`[[buttons]]`: one named answer to the questions of a graph, a node, or both."""

    label: str
    answer: JsonData
    graph: str = ""
    node: str = ""
    means: Meaning = ""


class SmtpConfig(Section):
    """`[delivery.smtp]`: the mail server that every email channel uses."""

    host: str = ""
    port: CountOrOff = 0  # by default, the usual one for `security`
    security: Annotated[str, _one_of(SECURITY_PORTS)] = "starttls"
    sender: str = ""
    user: str = ""
    password_env: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.port > 65535:
            raise SectionError("port must be at most 65535.")
        if self.host and not self.sender:
            raise SectionError("sender is missing. It is the address that mail comes from.")
        if self.sender:
            check_mailbox("sender", self.sender)
        if bool(self.user) != bool(self.password_env):
            raise SectionError("user and password_env go together.")
        return self


class DeliveryConfig(Section):
    """`[delivery]`: where notifications and outcomes are sent."""

    channels: dict[str, Annotated[Any, _read_by("read_channel")]] = {}
    applications: dict[str, Annotated[Any, _read_by("Webhook.model_validate")]] = {}  # by source
    smtp: SmtpConfig = Field(default_factory=SmtpConfig)
    timeout: Number = 10
    attempts: Count = 16
    keep_days: Number = 30
    # How long an application may leave a decision untaken, or stay silent once it took it.
    hand_over_timeout: Number = 120

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, channel in self.channels.items():
            channel.check_within(self, name)
        return self


class ExperimentsConfig(Section):
    """`[experiments]`: limits, and what an experiment may call unasked."""

    per_thread: Count = 50
    workers: Count = 2  # of their own, so that no experiment can keep a decision waiting
    timeout: Number = 120
    max_timeout: Number = 3600
    step_limit: Count = 100
    guarded_nodes: Names = []
    safe_nodes: Names = []
    safe_tools: Names = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.timeout > self.max_timeout:
            raise SectionError(f"timeout must not be more than max_timeout, {self.max_timeout:g}.")
        return self


class AuditConfig(Section):
    """`[audit]`: sealing, and saving signed heads. Paths start from the file's folder."""

    seal_interval: Number = 60
    heads_folder: str = ""
    head_interval: Number = 3600
    signing_key: str = ""  # a PEM file; by default the key is derived from the secret key
    # Sources whose application deletes checkpoints, or resumes and edits threads, by design.
    expect_deletions: Names = []
    expect_outside: Names = []


class StoreRetention(Section):
    """`[retention.stores.NAME]`: what is removed from an application's own store."""

    action: Annotated[Literal["trim", "delete"], _or_else('must be "trim" or "delete".')]
    after_days: Period = 7


class RetentionConfig(Section):
    """`[retention]`: what is removed, and when. Nothing is until this is set."""

    preset: Annotated[Literal["", "standard"], _or_else('must be "standard", or left out.')] = ""
    thin_after_days: Period = 1
    final_after_days: Period = 30
    sources: Names = []
    stores: dict[str, StoreRetention] = {}
    compact_every_hours: Period = 24

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.final_after_days < self.thin_after_days:
            raise SectionError("final_after_days must not be less than thin_after_days.")
        return self

    @property
    def on(self) -> bool:
        return bool(self.preset or self.stores)


class MaskRules(Section):
    """What is hidden besides the usual secrets, everywhere or in `[masking.sources.NAME]`."""

    fields: Paths = []  # such as "customer.ssn"
    patterns: Annotated[Names, AfterValidator(_patterns)] = []
    readable: Paths = []  # those that only look like secrets


class MaskingConfig(MaskRules):
    """`[masking]`: the rules, and who may reveal what they hide."""

    sources: dict[str, MaskRules] = {}
    reveal_roles: Names = ["admin"]
    reveal_period: Number = 300

    @model_validator(mode="after")
    def _check(self) -> Self:
        for role in self.reveal_roles:
            if role not in PERSON_ROLES:
                known = ", ".join(PERSON_ROLES)
                raise SectionError(f"reveal_roles has {role!r}. Choose from {known}.")
        return self


class HealthConfig(Section):
    """`[health]`: a threshold for each figure, and who is told when one is crossed."""

    save_ms: Number = 50
    restore_percent: Number = 99.99
    growth_percent: Number = 5
    conflict_percent: Number = 0.1
    failing_sources: Count = 1
    sync_lag: Number = 300
    queue_depth: CountOrOff = 0
    queue_age: NumberOrOff = 0
    time_to_decision: NumberOrOff = 0
    run_wait: Number = 300
    failed_runs: CountOrOff = 0
    node_errors: CountOrOff = 0
    node_time: NumberOrOff = 0
    thread_mb: NumberOrOff = 0
    growth_from_mb: Number = 10  # a few threads double a smaller archive

    window: Annotated[str, _one_of(WINDOWS)] = "24h"
    notify: Names = []
    mute: Names = []
    # How long a figure must stay across its threshold, or back within it, before anyone is told.
    sustain: Number = 120
    calm: Number = 900

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("restore_percent", "conflict_percent"):
            if getattr(self, name) >= 100:
                raise SectionError(f"{name} must be below 100.")
        if unknown := set(self.mute) - set(THRESHOLDS):
            raise SectionError(f"mute holds {min(unknown)!r}. Known: {', '.join(THRESHOLDS)}.")
        return self


class RoleRule(Section):
    """`[[sign_in.oidc.roles]]`: a role for the members of a group, or for email addresses."""

    role: Annotated[str, _one_of(PERSON_ROLES)]
    group: str = ""
    email: str = ""  # one address, or "@example.com"
    source: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.group and not self.email:
            raise SectionError("group or email must say who gets the role.")
        if self.email and self.email.count("@") != 1:
            raise SectionError('email must be an address, or a domain such as "@example.com".')
        return self


class OidcConfig(Section):
    """`[sign_in.oidc]`: single sign-on."""

    issuer: str = ""
    client_id: str = ""
    client_secret_env: str = "TIMETRAVEL_OIDC_SECRET"
    label: str = "single sign-on"
    scopes: Names = ["profile", "email"]
    name_claim: str = "preferred_username"
    groups_claim: str = "groups"
    verified_claim: str = "email_verified"
    session: Number = 12 * 3600
    roles: list[RoleRule] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.client_id or self.roles) and not self.issuer:
            raise SectionError("issuer is missing.")
        if self.issuer and not self.client_id:
            raise SectionError("client_id is missing.")
        if self.issuer and not _is_safe_issuer(self.issuer):
            raise SectionError("issuer must be an https:// URL of at most 255 characters.")
        return self


def _is_safe_issuer(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    local = parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
    return len(url) <= 255 and bool(parts.hostname) and (parts.scheme == "https" or local)


class SignInConfig(Section):
    """`[sign_in]`. Each limit is of failures within `lock_period`, and locks for as long."""

    attempts: Count = 5  # at one name from one address
    attempts_per_address: Count = 20
    attempts_per_name: Count = 50
    lock_period: Number = 900
    oidc: OidcConfig = Field(default_factory=OidcConfig)


class Config(Section):
    """The whole of `timetravel.toml`."""

    langgraph_json: str = ""
    python: str = ""
    workers: Count = 2
    overdue_after: Number = 300
    run_timeout: NumberOrOff = 0
    load_timeout: Number = 60
    stop_grace: Number = 10
    lease: Number = 15
    quiet_period: Number = 60
    sources: dict[str, SourceConfig] = {}
    graphs: dict[str, GraphConfig] = {}
    base_url: str = ""  # where people reach the dashboard, for links in notifications
    claim_period: Number = 600
    queues: dict[str, QueueConfig] = {}
    buttons: list[ButtonConfig] = []
    delivery: DeliveryConfig = Field(default_factory=DeliveryConfig)
    experiments: ExperimentsConfig = Field(default_factory=ExperimentsConfig)
    audit: AuditConfig = Field(default_factory=AuditConfig)
    retention: RetentionConfig = Field(default_factory=RetentionConfig)
    masking: MaskingConfig = Field(default_factory=MaskingConfig)
    health: HealthConfig = Field(default_factory=HealthConfig)
    sign_in: SignInConfig = Field(default_factory=SignInConfig)

    @model_validator(mode="after")
    def _check(self) -> Self:
        notified = {"health.notify": self.health.notify}
        for name, queue in self.queues.items():
            if name in ("", "-") or not name.isprintable():
                raise SectionError(f"{name!r} cannot be the name of a queue.")
            notified[f"queues.{name}"] = queue.notify + queue.escalate_notify
        for place, channels in notified.items():
            for channel in channels:
                if channel not in self.delivery.channels:
                    raise SectionError(f"{place}: there is no table delivery.channels.{channel}.")
        return self


# Reading the file


@cache
def current() -> Config:
    """This process's configuration. Without a file, every setting has its default."""
    path = config_path()
    if path.exists() or os.environ.get("TIMETRAVEL_CONFIG"):
        return read_config(path)
    return Config()


def read_config(path: Path) -> Config:
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
        return read_section(Config, tomllib.loads(re.sub(r"\r\n?", "\n", text)))
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, Invalid) as error:
        raise Invalid(f"{path}: {error}") from None


def read_section(kind: type[T], data: Any) -> T:
    """Validate a table. The first mistake raises `Invalid`, in a line that names the setting."""
    try:
        return kind.model_validate(data)
    except ValidationError as errors:
        first = errors.errors(include_input=False)[0]
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
    place, cause = "".join(parts), first.get("ctx", {}).get("error")
    if isinstance(cause, SectionError):
        raise Invalid(f"{place}.{cause}".removeprefix("."))
    problem = cause or _PROBLEMS.get(first["type"], f"is wrong: {first['msg']}.")
    raise Invalid(f"{place} {problem}".removeprefix("."))


# The environment


def config_path() -> Path:
    return Path(os.environ.get("TIMETRAVEL_CONFIG") or "timetravel.toml").expanduser().absolute()


def home() -> Path:
    """The data folder, which may not exist yet."""
    return Path(os.environ.get("TIMETRAVEL_HOME") or ".timetravel").expanduser().absolute()


def make_home() -> Path:
    folder = home()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Invalid(f"The data folder {folder} cannot be made: {error.strerror}.") from None
    return folder


def switch(variable: str) -> bool:
    """A variable that is on or off. These guard things, so a misspelling is not taken for off."""
    text = os.environ.get(variable, "").strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("", "0", "false", "no", "off"):
        return False
    raise Invalid(f"{variable} must be 1 or 0.")


def read_only() -> bool:
    return switch("TIMETRAVEL_READ_ONLY")


def proxies() -> int:
    """How many proxies of the operator's own stand between a browser and this server."""
    text = os.environ.get("TIMETRAVEL_PROXIES", "").strip() or "0"
    if not (text.isdecimal() and len(text) == 1):
        raise Invalid("TIMETRAVEL_PROXIES must be the number of proxies in front, from 0 to 9.")
    return int(text)


def base_url() -> str:
    """Where links lead. A server puts its own address into the variable, unless that is set."""
    return current().base_url or os.environ.get("TIMETRAVEL_BASE_URL", "")


def remember_address(url: str) -> None:
    """Keep the address that this data folder is served at, for the links that commands print."""
    with suppress(OSError):
        (home() / "address").write_text(url)


def last_address() -> str:
    with suppress(OSError, ValueError):
        return (home() / "address").read_text().strip()
    return ""
