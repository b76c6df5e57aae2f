"""The channels that messages go out by: email, signed webhooks and Apprise.

A channel is one class, listed in `CHANNELS`. Its fields are the settings of its
`[delivery.channels.NAME]` table. No error may name a secret address or a password.

Reading the configuration imports this module, so it imports no models.
"""

import json
import os
import smtplib
from contextlib import suppress
from email.header import Header
from email.utils import format_datetime, parseaddr
from http.client import responses
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, Self
from urllib.parse import urlsplit

from django.core.mail import EmailMessage
from django.core.mail.backends.smtp import EmailBackend
from pydantic import model_validator

from timetravel import conf
from timetravel.conf import DeliveryConfig, Names, SectionError
from timetravel.errors import Invalid, TimetravelError, needs_extra
from timetravel.formats.signatures import keys_of, signed_headers
from timetravel.formats.values import one_line

if TYPE_CHECKING:
    from .messages import Notification


class NotSent(TimetravelError):
    """One try failed. `retry_after` is the wait in seconds that the receiver asked for."""

    def __init__(self, message: str, retry_after: int = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Channel(conf.Section):
    """A way to send messages, with its settings. The first setting is the one that selects it."""

    medium: ClassVar[str]  # as the Deliveries page calls it

    @property
    def shown(self) -> str:
        """Where messages go, with no secret in it."""
        raise NotImplementedError

    def send(self, message: "Notification") -> None:
        """Try once. Raise `NotSent` if that fails."""
        raise NotImplementedError

    def check_ready(self) -> None:
        """Raise `Invalid` if something outside the file is missing, such as a variable."""

    def check_within(self, delivery: DeliveryConfig, name: str) -> None:
        """Raise `SectionError` if the rest of `[delivery]` lacks something that this needs."""

    @property
    def recipients(self) -> list[str]:
        """Each gets a delivery of its own, so that one that fails makes no other get it twice."""
        return [""]

    @property
    def problem(self) -> str:
        """Why nothing can be sent, as far as can be told without trying."""
        try:
            self.check_ready()
        except Invalid as error:
            return str(error)
        return ""


class Email(Channel):
    """Mail to a list of addresses, through the server of `[delivery.smtp]`."""

    medium = "email"

    email: Names

    @model_validator(mode="after")
    def _check(self) -> Self:
        for mailbox in self.email:
            conf.check_mailbox("email", mailbox)
        return self

    def check_within(self, delivery: DeliveryConfig, name: str) -> None:
        if not delivery.smtp.host:
            raise SectionError(f"smtp.host is missing, and channels.{name} sends email.")

    def check_ready(self) -> None:
        self._password()

    @property
    def shown(self) -> str:
        return ", ".join(self.email)

    @property
    def recipients(self) -> list[str]:
        return self.email

    def send(self, message: "Notification") -> None:
        if message.recipient and message.recipient not in self.email:
            raise Invalid(f"{message.recipient} is no longer one of this channel's addresses.")
        smtp, timeout = conf.current().delivery.smtp, conf.current().delivery.timeout
        # Every option is given, so that none comes from a host project's EMAIL_* settings.
        server = EmailBackend(
            alias="timetravel",  # from Django 6.1, a backend without a name is deprecated
            host=smtp.host,
            port=smtp.port or conf.SECURITY_PORTS[smtp.security],
            username=smtp.user,
            password=self._password(),
            use_tls=smtp.security == "starttls",
            use_ssl=smtp.security == "tls",
            ssl_keyfile="",
            ssl_certfile="",
            timeout=timeout,
        )
        try:
            server.open()
            server.send_messages([self._letter(message, smtp.sender)])
        except OSError as error:
            raise NotSent(f"The mail server {_mail_failure(error, timeout)}") from None
        finally:
            with suppress(OSError):  # a bad farewell is no reason to send the mail again
                server.close()

    def _password(self) -> str:
        name = conf.current().delivery.smtp.password_env
        return _variable(name) if name else ""

    def _letter(self, message: "Notification", sender: str) -> EmailMessage:
        subject, body = message.as_text()
        subject = subject.replace("=?", "= ?")  # a reader would decode it, line breaks and all
        if not subject.isascii():  # Django would fold it before its first word
            subject = Header(subject, "utf-8", header_name="Subject").encode(linesep="")
        domain = parseaddr(sender)[1].rpartition("@")[2]
        letter = EmailMessage(
            subject,
            body,
            sender,
            [message.recipient] if message.recipient else self.email,
            headers={
                "Date": format_datetime(message.delivery.created_at),
                "Message-ID": f"<{message.delivery.uid.hex}@{domain}>",
                "Auto-Submitted": "auto-generated",
            },
        )
        letter.encoding = "utf-8"
        return letter


def _mail_failure(error: OSError, timeout: float) -> str:
    if isinstance(error, smtplib.SMTPAuthenticationError):
        return "refused the user or the password."
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        error = smtplib.SMTPResponseException(*next(iter(error.recipients.values())))
    if isinstance(error, smtplib.SMTPResponseException):
        reply = error.smtp_error
        text = reply if isinstance(reply, str) else reply.decode(errors="replace")
        return f"answered {error.smtp_code} {one_line(text)}"
    if isinstance(error, smtplib.SMTPException):
        return f"could not be used: {one_line(str(error))}"
    if isinstance(error, TimeoutError):
        return f"could not be reached: no answer within {timeout:g} seconds."
    return f"could not be reached: {error.strerror or type(error).__name__}."


class Webhook(Channel):
    """A signed POST of JSON. An application's `[delivery.applications.SOURCE]` is one too."""

    medium = "webhook"

    url: str = ""
    url_env: str = ""  # for an address that is itself a secret
    secret_env: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.url) == bool(self.url_env):
            raise SectionError("url or url_env is needed, and only one of them.")
        if self.url and not _is_web_address(self.url):
            raise SectionError("url must be an http:// or https:// address with no password in it.")
        if not self.secret_env:
            raise SectionError(
                "secret_env is missing. It names the variable with the signing secret."
            )
        return self

    def check_ready(self) -> None:
        self._address()
        self._secret()

    @property
    def shown(self) -> str:
        """The host alone, since some services make the path the credential."""
        return f"${self.url_env}" if self.url_env else urlsplit(self.url).netloc

    def send(self, message: "Notification") -> None:
        from timetravel.client import http  # imports httpx, which most commands do not need

        event, timeout = message.as_event(), conf.current().delivery.timeout
        body = json.dumps(event, separators=(",", ":")).encode()
        headers = signed_headers(self._secret(), event["id"], body)
        try:
            with http.request(self._address(), body, headers, timeout) as reply:
                status, wait = reply.status_code, reply.headers.get("Retry-After", "")[:9]
        except http.Unreachable as error:
            raise NotSent(f"It could not be reached: {error}.") from None
        if not reply.is_success:
            said = f"It answered {status} {responses.get(status, '')}".strip() + "."
            if reply.is_redirect:
                said += " Redirects are not followed: set the final address."
            raise NotSent(said, int(wait) if wait.isdecimal() else 0)

    def _address(self) -> str:
        url = self.url or _variable(self.url_env)
        if not _is_web_address(url):
            raise Invalid(
                f"{self.url_env} must hold an http:// or https:// address with no password."
            )
        return url

    def _secret(self) -> str:
        secret = _variable(self.secret_env)
        try:
            keys_of(secret)
        except Invalid as error:
            raise Invalid(f"{self.secret_env} cannot be used. {error}") from None
        return secret


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        whole = parts.port != 0 and bool(parts.hostname) and "@" not in parts.netloc
    except ValueError:
        return False
    plain = url.isascii() and url.isprintable() and " " not in url
    return whole and plain and parts.scheme in ("http", "https")


class Apprise(Channel):
    """Text to Slack, Teams or any other service that the Apprise library knows."""

    medium = "Apprise"

    apprise_env: str

    def check_ready(self) -> None:
        _variable(self.apprise_env)
        if find_spec("apprise") is None:
            raise Invalid(needs_extra("This channel", "apprise"))

    @property
    def shown(self) -> str:
        return f"${self.apprise_env}"

    def send(self, message: "Notification") -> None:
        import apprise

        options = apprise.AppriseAsset(http_redirects=False, async_mode=False)
        service = apprise.Apprise(asset=options)
        if not service.add(_variable(self.apprise_env)) or len(service) != 1:
            raise Invalid(f"{self.apprise_env} must hold one URL that Apprise knows.")
        subject, body = message.as_text()
        if not service.notify(title=subject, body=body, body_format=apprise.NotifyFormat.TEXT):
            raise NotSent("Apprise could not send it. The server's log has the service's answer.")


CHANNELS: tuple[type[Channel], ...] = (Email, Webhook, Apprise)


def read_channel(table: Any) -> Channel:
    """The one channel that has all the settings which a table gives. An empty one is not given."""
    if not isinstance(table, dict):
        raise ValueError("must be a table.")
    conf.require_known(table, [name for kind in CHANNELS for name in kind.model_fields])
    given = {name: value for name, value in table.items() if value not in ("", [])}
    fitting = [kind for kind in CHANNELS if given.keys() <= kind.model_fields.keys()]
    if len(fitting) != 1:
        *others, last = (next(iter(kind.model_fields)) for kind in CHANNELS)
        raise SectionError(f"{', '.join(others)} or {last} is needed, and only one of them.")
    return fitting[0].model_validate(given)


def endpoints() -> dict[str, Channel]:
    """Everywhere that messages go, by the table's name under `[delivery]`."""
    config = conf.current().delivery
    found = {f"applications.{name}": hook for name, hook in config.applications.items()}
    return found | {f"channels.{name}": channel for name, channel in config.channels.items()}


def endpoint_problems() -> list[str]:
    """A line for each endpoint that cannot be used as things stand."""
    return [f"delivery.{name}: {at.problem}" for name, at in endpoints().items() if at.problem]


def _variable(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise Invalid(f"The environment variable {name} is not set.")
    return value
