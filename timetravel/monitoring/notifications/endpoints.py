"""The configured places that messages go to."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from urllib.parse import urlsplit

from timetravel import conf
from timetravel.conf import ChannelConfig, WebhookConfig, is_web_address
from timetravel.errors import Invalid
from timetravel.formats.signatures import keys_of
from timetravel.models.notifications import Delivery


def variable(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise Invalid(f"The environment variable {name} is not set.")
    return value


@dataclass(frozen=True, slots=True)
class Endpoint:
    name: str
    config: WebhookConfig

    @property
    def mailboxes(self) -> list[str]:
        return self.config.email if isinstance(self.config, ChannelConfig) else []

    @property
    def apprise_env(self) -> str:
        return self.config.apprise_env if isinstance(self.config, ChannelConfig) else ""

    @property
    def medium(self) -> str:
        return "email" if self.mailboxes else "Apprise" if self.apprise_env else "webhook"

    @property
    def shown(self) -> str:
        """A webhook's path is left out, since some services make it the credential."""
        if named := self.apprise_env or self.config.url_env:
            return f"${named}"
        return ", ".join(self.mailboxes) or urlsplit(self.config.url).netloc

    def url(self) -> str:
        url = self.config.url or variable(self.config.url_env)
        if not is_web_address(url):
            raise Invalid(
                f"{self.config.url_env} must hold an http:// or https:// address with no password."
            )
        return url

    def secret(self) -> str:
        secret = variable(self.config.secret_env)
        try:
            keys_of(secret)
        except Invalid as error:
            raise Invalid(f"{self.config.secret_env} cannot be used. {error}") from None
        return secret

    @property
    def problem(self) -> str:
        """Why nothing can be sent, as far as can be told without trying."""
        try:
            if self.apprise_env:
                variable(self.apprise_env)
                if find_spec("apprise") is None:
                    return "Apprise is not installed. Install timetravel-dashboard[apprise]."
            elif not self.mailboxes:
                self.url()
                self.secret()
            elif password_env := conf.current().delivery.smtp.password_env:
                variable(password_env)
        except Invalid as error:
            return str(error)
        return ""

    def queue(self, **fields: object) -> None:
        """A row for each mailbox, so that one that bounces makes no other get the mail twice."""
        for mailbox in self.mailboxes or [""]:
            Delivery.objects.create(endpoint=self.name, mailbox=mailbox, **fields)


def endpoints() -> dict[str, Endpoint]:
    config = conf.current().delivery
    tables = {f"applications.{name}": table for name, table in config.applications.items()}
    tables |= {f"channels.{name}": table for name, table in config.channels.items()}
    return {name: Endpoint(name, table) for name, table in tables.items()}


def problems() -> list[str]:
    return [f"delivery.{name}: {at.problem}" for name, at in endpoints().items() if at.problem]
