"""The `[delivery]` table: where notifications and outcomes are sent."""

from dataclasses import dataclass, field
from email.utils import parseaddr
from urllib.parse import urlsplit

from timetravel.errors import Invalid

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
