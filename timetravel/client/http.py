"""The HTTP client: one request to anywhere, and calls to a dashboard's REST API."""

import json
import ssl
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpcore  # noqa: F401  httpx imports it at first use, which may be while Python exits
import httpx

from timetravel.errors import TimetravelError

Record = dict[str, Any]  # as in `formats.wire`, which logging has no need to load

_MAX_ERROR_BYTES = 2**16


class Unreachable(TimetravelError):
    """No reply came. The message is the cause, and names no address."""


class PushError(TimetravelError):
    """A request to the dashboard failed. `status` is the HTTP status, or 0 with no reply."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class ApiError(TimetravelError):
    """A call of `Client` failed.

    `status` is the HTTP status, or 0 with no reply. `field` names the input at fault.
    """

    def __init__(self, message: str, status: int = 0, field: str = "") -> None:
        super().__init__(message)
        self.status, self.field = status, field


@contextmanager
def request(
    url: str, body: bytes | None, headers: Mapping[str, str], timeout: float
) -> Iterator[httpx.Response]:
    """POST a JSON body or, with none, GET. Gives the unread reply, or raises `Unreachable`.

    No redirect is followed, so a token or a message goes only where it was meant to. This uses
    httpx's transport and not its `Client`, which logs each URL: a webhook's may be a secret.
    """
    named = {"Content-Type": "application/json", "User-Agent": "timetravel", **headers}
    try:
        outgoing = httpx.Request(
            "GET" if body is None else "POST",
            url,
            headers=httpx.Headers(named, encoding="latin-1"),
            content=body,
            extensions={"timeout": httpx.Timeout(timeout).as_dict()},
        )
        with _transport(url) as transport, closing(transport.handle_request(outgoing)) as reply:
            yield reply
    except httpx.TimeoutException:
        raise Unreachable(f"no answer within {timeout:g} seconds") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise Unreachable(_cause(error)) from None


def _transport(url: str) -> httpx.HTTPTransport:
    """A connection that trusts the system's authorities and uses its proxy, as Python does."""
    target, proxy = urlsplit(url), None
    address = "" if proxy_bypass(target.netloc) else getproxies().get(target.scheme, "")
    if target.scheme == "https" or address.startswith("https:"):
        trust = ssl.create_default_context()
    else:  # it is not used, and loading the authorities is slow
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if address.startswith("https:") and target.scheme == "http":
        proxy = httpx.Proxy(address, ssl_context=trust)
    elif address:  # urllib too opens a tunnel in plain HTTP, whichever of the two is written
        address = address.replace("https://", "http://", 1)
        proxy = httpx.Proxy(address if "://" in address else f"http://{address}")
    return httpx.HTTPTransport(verify=trust, proxy=proxy)


def _cause(error: BaseException) -> str:
    """The system's own words, since a library's may quote the address or a header."""
    if isinstance(error, httpx.ProxyError):
        return f"the proxy answered {error}"
    inner: BaseException | None = error
    while inner:
        if isinstance(inner, OSError):
            return inner.strerror or type(inner).__name__
        inner = inner.__cause__ or inner.__context__
    return type(error).__name__


@dataclass(frozen=True, slots=True)
class Dashboard:
    """A dashboard's address, with a token for it and the source that is spoken for."""

    url: str
    source: str
    token: str = field(repr=False, compare=False)
    timeout: float = 90

    @classmethod
    def of(cls, url: str, token: str, source: str) -> "Dashboard":
        """Check and tidy what a caller gave."""
        try:
            parts = urlsplit(url)
            plain = parts.port != 0 and not (parts.query or parts.fragment or "@" in parts.netloc)
            plain = plain and parts.scheme in ("http", "https") and bool(parts.hostname)
        except (ValueError, TypeError, AttributeError):
            plain = False
        if not plain:
            raise PushError("url must be the dashboard's address, such as http://127.0.0.1:8000.")
        token = token.strip() if isinstance(token, str) else ""
        if not (token and token.isascii() and token.isprintable()):
            raise PushError("token must be one printed by `timetravel token create`.")
        return cls(url.rstrip("/").removesuffix("/api/v1"), source, token)

    def exchange(self, path: str, body: bytes | None, **headers: str) -> tuple[int, Record]:
        """One call's status and JSON object, which is empty if the reply is anything else."""
        url, data = f"{self.url}/api/v1/{path}", bytearray()
        headers["Authorization"] = f"Bearer {self.token}"
        with request(url, body, headers, self.timeout) as reply:
            for chunk in reply.iter_raw():
                data += chunk
                if not reply.is_success and len(data) > _MAX_ERROR_BYTES:
                    break
        try:
            found = json.loads(data)
        except ValueError:
            found = None
        return reply.status_code, found if isinstance(found, dict) else {}

    def get(self, route: str, query: Record, *, expect: set[str]) -> Record:
        """Raises `PushError`. `expect` names the keys that tell a dashboard's reply from others."""
        return self._call(f"{route}/?{urlencode(query)}", None, expect)

    def post(self, route: str, body: str, *, expect: set[str]) -> Record:
        """As `get`, with a body of JSON."""
        return self._call(f"{route}/", body.encode(), expect)

    def send(
        self,
        records: Sequence[Record] = (),
        *,
        whole: Iterable[str] = (),
        deleted: Iterable[str] = (),
        report: Record | None = None,
    ) -> Record:
        """Push checkpoints and writes. `whole` names the threads that have no more to come."""
        body = {
            "source": self.source,
            "checkpoints": [record for record in records if "body" in record],
            "writes": [record for record in records if "body" not in record],
            "whole": list(whole),
            "deleted": list(deleted),
            "report": report,
        }
        return self.post("push", json.dumps(body), expect={"checkpoints", "writes", "held"})

    def _call(self, path: str, body: bytes | None, expect: set[str]) -> Record:
        try:
            status, found = self.exchange(path, body)
        except Unreachable as error:
            raise self._error(f"cannot be reached: {error}.") from None
        if status >= 300:
            pushing = not path.startswith("feed/")
            raise self._error(_refusal(status, found.get("detail"), pushing=pushing), status)
        if not expect <= found.keys():
            raise self._error("answers, but not as a timetravel dashboard.", 200)
        return found

    def _error(self, what: str, status: int = 0) -> PushError:
        return PushError(" ".join(f"{self.url} {what}".replace(self.token, "…").split()), status)


def _refusal(status: int, detail: object, *, pushing: bool) -> str:
    if status < 400:
        return "redirects, and the token is not sent on. Use the dashboard's final address."
    route, what = ("push", "push") if pushing else ("feed", "request")
    if status in (404, 405) and (pushing or not detail):
        return f"has no {route} route. Use the address of the dashboard's front page."
    return f"refused the {what} ({status}): {detail or httpx.codes.get_reason_phrase(status)}"
