"""Calls to the REST API, with its refusals as exceptions."""

import datetime as dt
import json
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from http.client import HTTPException
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit
from uuid import UUID

from timetravel.errors import TimetravelError

from .transport import Endpoint, NoRedirects, json_object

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
    endpoint: Endpoint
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
