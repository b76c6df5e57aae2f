"""Calls to the REST API, with its refusals as exceptions."""

import datetime as dt
import json
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from http.client import HTTPException
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit
from uuid import UUID

from timetravel.errors import TimetravelError
from timetravel.formats.wire import Record

# MERGED: One request to the dashboard.

# What a client puts into one request, well below what the server takes.
BATCH_ROWS = 500
BATCH_BYTES = 4 * 2**20
_TIMEOUT = 90


class PushError(TimetravelError):
    """A request to the dashboard failed. `status` is the HTTP status, or 0 with no reply."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        """A token or a customer's messages go only to the address that was given for them."""


@dataclass(frozen=True, slots=True)
class Dashboard:
    url: str
    source: str
    token: str = field(repr=False, compare=False)
    timeout: float = _TIMEOUT

    @classmethod
    def of(cls, url: str, token: str, source: str) -> "Dashboard":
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

    def send(
        self,
        records: Sequence[Record] = (),
        *,
        whole: Iterable[str] = (),
        deleted: Iterable[str] = (),
        report: Record | None = None,
    ) -> Record:
        body = {
            "source": self.source,
            "checkpoints": [record for record in records if "body" in record],
            "writes": [record for record in records if "body" not in record],
            "whole": list(whole),
            "deleted": list(deleted),
            "report": report,
        }
        return self.post("push", json.dumps(body), expect={"checkpoints", "writes", "held"})

    def post(self, route: str, body: str, *, expect: set[str]) -> Record:
        """`expect` names the keys by which a dashboard's reply is told from any other."""
        return self._call(f"{route}/", body.encode(), expect)

    def get(self, route: str, query: Record, *, expect: set[str]) -> Record:
        return self._call(f"{route}/?{urlencode(query)}", None, expect)

    def _call(self, path: str, body: bytes | None, expect: set[str]) -> Record:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/api/v1/{path}", body, headers)
        try:
            with urllib.request.build_opener(NoRedirects).open(
                request, timeout=self.timeout
            ) as reply:
                found = json_object(reply.read())
        except urllib.error.HTTPError as error:
            raise self._error(
                _explain(error, pushing=not path.startswith("feed/")), error.code
            ) from None
        except (OSError, HTTPException, ValueError) as error:
            raise self._error(f"cannot be reached: {getattr(error, 'reason', error)}.") from None
        if not expect <= found.keys():
            raise self._error("answers, but not as a timetravel dashboard.", 200)
        return found

    def _error(self, what: str, status: int = 0) -> PushError:
        return PushError(" ".join(f"{self.url} {what}".replace(self.token, "…").split()), status)


def json_object(data: bytes) -> Record:
    try:
        found = json.loads(data)
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _explain(error: urllib.error.HTTPError, *, pushing: bool) -> str:
    try:
        with error:
            detail = json_object(error.read(2**16)).get("detail")
    except (OSError, HTTPException):
        detail = None
    if 300 <= error.code < 400:
        return "redirects, and the token is not sent on. Use the dashboard's final address."
    route, what = ("push", "push") if pushing else ("feed", "request")
    if error.code in (404, 405) and (pushing or not detail):
        return f"has no {route} route. Use the address of the dashboard's front page."
    return f"refused the {what} ({error.code}): {detail or error.reason}"


Json = dict[str, Any]


class ApiError(TimetravelError):
    """`status` is the HTTP status, or 0 with no reply. `field` names the input at fault."""

    def __init__(self, message: str, status: int = 0, field: str = "") -> None:
        super().__init__(message)
        self.status, self.field = status, field


def _as_text(value: Any) -> str:
    """The form in which the API shows these types, and reads them back."""
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


@dataclass(frozen=True, slots=True)
class Caller:
    endpoint: Dashboard
    timeout: float

    def get(self, route: str, **query: Any) -> Json:
        given = {name: value for name, value in query.items() if value is not None}
        return self._call(f"{route}/?{urlencode(given)}", None, {})

    def each(self, route: str, **query: Any) -> Iterator[Json]:
        """Only the cursor is taken from `next`, so the token goes to no other address."""
        while True:
            page = self.get(route, limit=1000, **query)
            yield from page["results"]
            if not page["next"]:
                return
            query["cursor"] = parse_qs(urlsplit(page["next"]).query)["cursor"][0]

    def post(self, route: str, body: Mapping[str, Any], idempotency_key: str = "") -> Json:
        try:
            data = json.dumps(body, default=_as_text, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise ApiError(f"Nothing was sent: {error}.") from None
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else {}
        return self._call(f"{route}/", data, headers)

    def _call(self, path: str, data: bytes | None, headers: dict[str, str]) -> Json:
        url, token = self.endpoint.url, self.endpoint.token
        headers = headers | {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/api/v1/{path}", data, headers)
        opener = urllib.request.build_opener(NoRedirects)
        try:
            try:
                with opener.open(request, timeout=self.timeout) as reply:
                    status, found = reply.status, json_object(reply.read())
            except urllib.error.HTTPError as refusal:
                with refusal:
                    status, found = refusal.code, json_object(refusal.read(2**16))
        except (OSError, HTTPException, ValueError) as error:
            doubt = " The request may still have been carried out." if data else ""
            cause = getattr(error, "reason", error)
            raise ApiError(f"{url} did not answer: {cause}.{doubt}") from None
        if status < 300 and found:
            return found
        if isinstance(found.get("detail"), str):
            raise ApiError(found["detail"], status, found.get("field", ""))
        raise ApiError(f"{url} answers ({status}), but not as a timetravel dashboard.", status)
