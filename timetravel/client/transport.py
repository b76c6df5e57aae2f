"""One request to the dashboard."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.parse import urlencode, urlsplit

from timetravel.errors import TimetravelError
from timetravel.formats.wire import Record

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
class Endpoint:
    url: str
    source: str
    token: str = field(repr=False, compare=False)
    timeout: float = _TIMEOUT

    @classmethod
    def of(cls, url: str, token: str, source: str) -> "Endpoint":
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
