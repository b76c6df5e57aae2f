"""Reaching a source's server: its address, its headers, a client, and what its failures mean.

    with Server.of(source).connect() as connection:
        connection.client.threads.get(thread_id)

Every request of that `langgraph-sdk` client is sent once, follows no redirect, and raises a
`ServerError` whose message is fit to show.
"""

import base64
import datetime as dt
import ipaddress
import json
import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import SplitResult, unquote, urljoin, urlsplit

from timetravel.errors import Invalid, SourceError
from timetravel.formats.values import MASK
from timetravel.models import Source
from timetravel.models.encryption import decrypt_url, encrypt_url

if TYPE_CHECKING:
    import httpx

API_KEY_HEADER = "x-api-key"
CONNECT_SECONDS = 5
REPLY_SECONDS = 60
# Less than uvicorn's five, so that no request goes out on a connection that is being closed.
_KEEP_ALIVE_SECONDS = 2
_HEADER_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")
_OWN_HEADERS = ("host", "content-length", "content-type", "transfer-encoding", "connection")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class ServerError(SourceError):
    """A request failed.

    `status` is the reply's, or None if none came. `may_have_acted` is false only where the server
    cannot have carried the request out. `retry_after` is how many seconds it asked to be left
    alone for. `detail` is its own reason for a 4xx.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        may_have_acted: bool = False,
        retry_after: float | None = None,
        detail: str = "",
    ) -> None:
        super().__init__(message)
        self.status, self.may_have_acted = status, may_have_acted
        self.retry_after, self.detail = retry_after, detail

    @property
    def is_overload(self) -> bool:
        """Whether the server is there, but should be given time."""
        return self.status is not None and (self.status == 429 or self.status >= 500)


@dataclass(frozen=True, slots=True)
class Server:
    """Where a server is, and the headers that it is sent. Only `url` is fit to show."""

    url: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, text: str, headers: Mapping[str, str] | None = None) -> "Server":
        """Read a URL that a person typed. A user and password in it become a header."""
        parts, checked = _split(text.strip()), _checked_headers(headers or {})
        if parts.username or parts.password:
            pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
            checked.setdefault("authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
        return cls(_origin(parts) + parts.path.rstrip("/"), checked)

    @classmethod
    def of(cls, source: Source) -> "Server":
        """The server of a source that has a `server_url`."""
        if not source.server_url:
            raise SourceError(f"{source} has no server.")
        stored = source.server_headers
        return cls(source.server_url, json.loads(decrypt_url(stored)) if stored else {})

    def columns(self) -> dict[str, str]:
        """What a source keeps of it."""
        headers = encrypt_url(json.dumps(dict(self.headers))) if self.headers else ""
        return {"server_url": self.url, "server_headers": headers}

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        with suppress(ValueError):
            address = ipaddress.ip_address(host)
            return address.is_loopback or address.is_unspecified
        return host == "localhost"

    def connect(self, *, reply_seconds: float = REPLY_SECONDS) -> "Connection":
        return Connection(self, reply_seconds)


def _split(text: str) -> SplitResult:
    try:
        parts = urlsplit(text)
        usable = parts.scheme in _DEFAULT_PORTS and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        usable = False
    if not usable or " " in text or not text.isprintable():
        raise Invalid("A server's address looks like http://127.0.0.1:2024.", field="address")
    if parts.query or parts.fragment:
        raise Invalid(
            "A server's address has no ? or #. From a link to Studio, give only its baseUrl.",
            field="address",
        )
    return parts


def _origin(parts: SplitResult) -> str:
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    port = "" if parts.port in (None, _DEFAULT_PORTS.get(parts.scheme)) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers, with names in lower case. No refusal repeats a value, or what may be one."""
    checked = {}
    for given, text in headers.items():
        name, value = given.strip().lower(), text.strip()
        if not _HEADER_NAME.fullmatch(name):
            raise Invalid("A header's name has only letters, digits and dashes.", field="headers")
        if name in _OWN_HEADERS:
            raise Invalid(f"The header {name} cannot be set.", field="headers")
        if not (value and value.isascii() and value.isprintable()):
            raise Invalid("A header's value must be one line of ASCII text.", field="headers")
        checked[name] = value
    return checked


def headers_from_environment(variables: Mapping[str, str], api_key_env: str = "") -> dict[str, str]:
    """Each header's value, from the variable that is named for it.

    It is for the command line and `timetravel.toml` only. Whoever could name a variable on a page
    could have the dashboard's own secrets sent to an address of their choice.
    """
    named = {**variables, API_KEY_HEADER: api_key_env} if api_key_env else variables
    for header, variable in named.items():
        # What is no variable's name may be the secret itself, so it is not repeated.
        if not _VARIABLE.fullmatch(variable):
            raise Invalid(f"For the header {header}, name a variable that holds its value.")
        if not os.environ.get(variable, "").strip():
            raise Invalid(f"The variable that is named for the header {header} is not set.")
    return _checked_headers({header: os.environ[variable] for header, variable in named.items()})


@dataclass(frozen=True, slots=True)
class ServerInfo:
    """What a server says of itself."""

    is_aegra: bool
    version: str

    @property
    def product(self) -> str:
        return "Aegra" if self.is_aegra else "Agent Server"


class Connection:
    """An open client for one server. It sends nothing until it is used."""

    def __init__(self, server: Server, reply_seconds: float) -> None:
        import httpx  # both are slow to import, and most installations have no server
        from langgraph_sdk.client import SyncLangGraphClient

        class Client(httpx.Client):
            def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
                try:
                    response = super().send(request, **options)
                except httpx.HTTPError as error:
                    raise _unanswered(server, error, reply_seconds) from None
                if refusal := _refusal(server, response):
                    response.close()
                    raise refusal
                return response

        limits = httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS)
        self.server = server
        # `get_sync_client` would look for LangSmith's keys in the environment, and retry.
        self.client: SyncLangGraphClient = SyncLangGraphClient(
            Client(
                base_url=server.url,
                headers={"user-agent": "timetravel", **server.headers},
                timeout=httpx.Timeout(reply_seconds, connect=CONNECT_SECONDS),
                limits=limits,
                verify=_trusted_authorities() if server.url.startswith("https:") else False,
                follow_redirects=False,
                trust_env=not server.is_local,  # a proxy cannot reach this machine's own ports
            )
        )

    @cached_property
    def info(self) -> ServerInfo:
        """Which kind of server it is. Raises ServerError if it is neither."""
        try:
            found = self.client.http.get("/info")
        except ValueError:
            found = None
        except ServerError as error:
            if error.status not in (400, 404, 405):
                raise
            found = None
        if isinstance(found, dict):
            is_aegra = "aegra" in str(found.get("name")).lower()
            if is_aegra or found.keys() & {"langgraph_py_version", "langgraph_js_version", "flags"}:
                return ServerInfo(is_aegra, str(found.get("version", ""))[:40])
        raise _no_agent_server(self.server)

    def close(self) -> None:
        self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@cache
def _trusted_authorities() -> ssl.SSLContext:
    import httpx

    return httpx.create_ssl_context()


def _no_agent_server(server: Server, **facts: Any) -> ServerError:
    return ServerError(
        f"{server.url} answers, but not as an Agent Server or Aegra does. Give the address of the "
        "API itself, such as the one that langgraph dev prints.",
        **facts,
    )


def _unanswered(server: Server, error: "httpx.HTTPError", reply_seconds: float) -> ServerError:
    """Why no reply came. The library's own words are left out, since they can quote a header."""
    import httpx

    url = server.url
    if isinstance(error, httpx.ConnectError):
        return ServerError(_not_connected(url, str(error)))
    if isinstance(error, httpx.ConnectTimeout | httpx.PoolTimeout):
        return ServerError(f"{url} did not accept a connection in time. Check the address.")
    if isinstance(error, httpx.ProxyError):
        return ServerError(f"The proxy did not connect to {url}. Check HTTPS_PROXY and NO_PROXY.")
    if isinstance(error, httpx.TimeoutException):
        message = f"{url} did not answer within {reply_seconds:g} seconds."
    else:
        message = f"{url} broke off without an answer. It may be restarting, or no HTTP server."
    return ServerError(message, may_have_acted=True)


def _not_connected(url: str, cause: str) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        return (
            f"The certificate of {url} is not trusted. Check the host's name, or name your "
            "authority's certificate in SSL_CERT_FILE."
        )
    if "SSL" in cause or "TLS" in cause:
        return f"{url} did not agree on TLS. If the server has none, start with http://."
    if "refused" in cause.lower():
        return f"{url} refused the connection. Check that the server runs, and its port."
    return f"{url} cannot be reached ({cause[:100]}). Check the address."


def _refusal(server: Server, response: "httpx.Response") -> ServerError | None:
    """What is wrong with a reply, if anything."""
    url, status = server.url, response.status_code
    if status < 300:
        kind = response.headers.get("content-type", "json")
        if status == 204 or "json" in kind or "event-stream" in kind:
            return None
        return _no_agent_server(server, status=status, may_have_acted=True)
    if status < 400:
        return ServerError(
            f"{url} redirects to {_destination(response)}, and no redirect is followed. If the "
            "server is there, give that address. If it is a sign-in page, give a header.",
            status=status,
        )
    if status in (401, 403):
        advice = (
            f"It does not accept the headers given ({', '.join(sorted(server.headers))})."
            if server.headers
            else "Give it a key or a header: --api-key-env, --header-env, or on the Sources page."
        )
        return ServerError(f"{url} refused access ({status}). {advice}", status=status)
    wait = _retry_after(response.headers.get("retry-after", ""))
    if status == 429:
        message = f"{url} is getting too many requests (429). Try again later."
        return ServerError(message, status=status, retry_after=wait)
    if status >= 500:
        message = f"{url} failed with an error of its own ({status}). Its log says why."
        return ServerError(message, status=status, may_have_acted=True, retry_after=wait)
    detail = _detail(server, response)
    message = f"{url} refused a request ({status}){f': {detail}' if detail else '.'}"
    return ServerError(message, status=status, detail=detail)


def _destination(response: "httpx.Response") -> str:
    with suppress(ValueError):
        return _origin(urlsplit(urljoin(str(response.url), response.headers.get("location", ""))))
    return "another address"


def _retry_after(text: str) -> float | None:
    """The seconds in a Retry-After header, which has a number or a date."""
    if text.isdecimal():
        return float(text)
    with suppress(ValueError, TypeError):
        return max(0.0, (parsedate_to_datetime(text) - dt.datetime.now(dt.UTC)).total_seconds())
    return None


def _detail(server: Server, response: "httpx.Response") -> str:
    try:
        body = json.loads(response.read())
    except ValueError:
        return ""
    found = (body.get("detail") or body.get("message")) if isinstance(body, dict) else None
    text = found if isinstance(found, str) else ""
    for value in server.headers.values():
        text = text.replace(value.rpartition(" ")[2], MASK)
    return " ".join(text.split())[:300]
