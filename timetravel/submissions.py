"""Carrying out a posted form once, however often it arrives, and keeping its reply for a while.

Django masks the CSRF token anew for each page, so the token tells one showing of a form from the
next. The same token with the same input is a double click, or a reload that sends the form again.
Such a request waits for the first one, and gets its reply.

A reply may hold a new token or a thread's values. It is encrypted with a key that is made from the
request, and of which the archive has only a digest.
"""

import datetime as dt
import hashlib
import json
import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from django.contrib import messages
from django.db import IntegrityError, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.http.response import HttpResponseBase
from django.middleware.csrf import CSRF_TOKEN_LENGTH, get_token
from django.utils import timezone
from django.utils.crypto import salted_hmac

from timetravel.audit.events import Actor
from timetravel.errors import Conflict
from timetravel.models import Submission
from timetravel.models.encryption import decrypt_with, encrypt_with

KEPT_FOR = dt.timedelta(hours=1)
# The parameter by which a page's address names a kept reply.
SENT = "sent"
# The cookie that tells the page's script which form was accepted, so that its draft ends.
ACCEPTED = "timetravel_accepted"

_TOKEN = "csrfmiddlewaretoken"
_TOKEN_INPUT = re.compile(rf'(?<=name="{_TOKEN}" value=")\w+')
_WAIT_SECONDS = 30


@dataclass(frozen=True, slots=True)
class _Reply:
    """A response as it is kept, with the messages that wait for the next page."""

    status: int
    headers: dict[str, str]
    text: str
    said: list[tuple[int, str]]

    def as_response(self, request: HttpRequest) -> HttpResponse:
        waiting = _waiting_messages(request)
        for level, text in self.said:
            if (level, text) not in waiting:
                messages.add_message(request, level, text)
        if "Location" in self.headers:
            return HttpResponseRedirect(self.headers["Location"], headers=self.headers)
        # Its forms are shown anew, and sending one of them again is a new submission.
        html = _TOKEN_INPUT.sub(get_token(request), self.text)
        return HttpResponse(html, status=self.status, headers=self.headers)


def _waiting_messages(request: HttpRequest) -> list[tuple[int, str]]:
    """The messages that no page has shown yet. Reading them here does not use them up."""
    storage: Any = messages.get_messages(request)
    if not storage or storage.used:
        return []
    found = [(message.level, str(message.message)) for message in storage]
    storage.used = False
    return found


class KeptReply:
    """The place of one submission's reply. Reading it takes both its `handle` and its `owner`."""

    def __init__(self, handle: str, owner: str, within: dt.timedelta = KEPT_FOR) -> None:
        self.handle, self._within = handle, within
        self._key = _keyed("key", handle, owner)
        self._digest = hashlib.sha256(self._key).hexdigest()
        self._rows = Submission.objects.filter(digest=self._digest)

    @classmethod
    def of_post(
        cls, request: HttpRequest, owner: str, within: dt.timedelta = KEPT_FOR
    ) -> "KeptReply | None":
        """None unless the request has a token as a page gives it."""
        if len(request.POST.get(_TOKEN, "")) != CSRF_TOKEN_LENGTH:
            return None
        files = [
            (name, [(file.name, file.size) for file in chosen])
            for name, chosen in request.FILES.lists()
        ]
        sent = request.get_full_path(), sorted(request.POST.lists()), files
        return cls(_keyed("handle", *sent).hex()[:32], owner, within)

    def read(self, request: HttpRequest) -> HttpResponse | None:
        current = self._rows.filter(created_at__gt=timezone.now() - self._within)
        if not (stored := current.values_list("reply", flat=True).first()):
            return None
        return _Reply(**json.loads(decrypt_with(self._key, stored))).as_response(request)

    def once(
        self,
        request: HttpRequest,
        act: Callable[[], HttpResponseBase],
        took_effect: Callable[[HttpResponseBase], bool],
    ) -> HttpResponseBase:
        """Call `act`, unless this submission already took effect. A refused one is tried again."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self._begin():
            if reply := self.read(request):
                return reply
            if self._rows.filter(reply="").exists():
                raise Conflict("This form was already sent, and was carried out once.")
            if time.monotonic() > deadline:
                raise Conflict(
                    "This form was already sent, and has no result yet. Look at the page again "
                    "before you repeat it."
                )
            time.sleep(0.05)
        try:
            response = act()
        except Exception:
            self._rows.delete()
            raise
        if isinstance(response, HttpResponse) and took_effect(response):
            self._keep(request, response)
        else:
            self._rows.delete()
        return response

    def _begin(self) -> bool:
        """Whether this request is the first. The unique digest settles a race."""
        now = timezone.now()
        if self._rows.filter(created_at__gt=now - self._within).exists():
            return False
        ended = Submission.objects.filter(created_at__lte=now - KEPT_FOR)
        try:
            with transaction.atomic():
                (ended | self._rows.filter(created_at__lte=now - self._within)).delete()
                Submission.objects.create(digest=self._digest)
        except IntegrityError:
            return False
        return True

    def _keep(self, request: HttpRequest, response: HttpResponse) -> None:
        text, headers = response.content.decode(), dict(response.headers)
        reply = _Reply(response.status_code, headers, text, _waiting_messages(request))
        stored = encrypt_with(self._key, json.dumps(asdict(reply)))
        self._rows.update(reply=stored, has_page=bool(text))


def _keyed(purpose: str, *parts: object) -> bytes:
    text = json.dumps([purpose, *parts])
    return salted_hmac("timetravel.submissions", text, algorithm="sha256").digest()


def owner_of(actor: Actor) -> str:
    """Whose a reply is. Once a person's roles change, what was kept for them cannot be read."""
    return json.dumps([actor.key, sorted(actor.roles), sorted(actor.scoped)])


def pseudonym_of(actor: Actor) -> str:
    """What a browser files a person's drafts under. It differs between installations."""
    return _keyed("person", actor.key).hex()[:16]


def acknowledge(request: HttpRequest, response: HttpResponseBase) -> None:
    """Tell the browser that its form was accepted. The start of a masked token is only its mask."""
    if (mark := request.POST.get(_TOKEN, "")[:16]).isalnum() and mark.isascii():
        response.set_cookie(ACCEPTED, mark, samesite="Strict", secure=request.is_secure())
