"""Calling any route as somebody, in a transaction that is then undone."""

import io
import zipfile
from dataclasses import dataclass

from django.conf import settings
from django.db import connection, transaction
from django.test import Client

from timetravel.accounts.tokens import create_token
from timetravel.accounts.users import set_roles
from timetravel.audit.events import SHELL
from timetravel.models import AuditEntry

_TRAIL = AuditEntry._meta.db_table


@dataclass
class Reply:
    status: int
    text: str  # with its headers, and unpacked if it is a ZIP
    location: str
    changed: set[int]  # the sources of which it added to the trail


def is_api(path):
    return path.startswith("api/") and path != "api/v1/docs/"


class Caller:
    """Sends a session's cookie to pages, and a token to the API."""

    def __init__(self, session="", token=""):
        self.session, self.token, self.client = session, token, Client()

    @classmethod
    def holding(cls, *roles, source=None, besides=""):
        """The token has the first role. The person also holds `besides`, on every source."""
        name = f"{roles[0]}-of-{source or 'all'}"
        client, sources = Client(), [source] if source else []
        client.force_login(set_roles(actor=SHELL, name=name, roles=roles, source=source))
        if besides:
            set_roles(actor=SHELL, name=name, roles=[besides])
        token = create_token(actor=SHELL, name=name, role=roles[0], sources=sources)
        return cls(client.cookies[settings.SESSION_COOKIE_NAME].value, token)

    def browser(self, **options):
        """A client with the session, whose requests are not undone."""
        client = Client(**options)
        client.cookies[settings.SESSION_COOKIE_NAME] = self.session
        return client

    def call(self, method, path, data=None, **headers):
        self.client.cookies.clear()
        self.client.cookies[settings.SESSION_COOKIE_NAME] = self.session
        options = {"headers": headers}
        if is_api(path):
            headers |= {"Authorization": f"Bearer {self.token}"} if self.token else {}
            options |= {} if method == "get" else {"content_type": "application/json"}
        with transaction.atomic():
            ((last,),) = _rows(f"SELECT max(seq) FROM {_TRAIL}")
            reply = getattr(self.client, method)(f"/{path}", data or {}, **options)
            text = f"{_body(reply)}\n{reply.get('Location')} {reply.get('Content-Disposition')}"
            changed = {
                key for (key,) in _rows(f"SELECT source_key FROM {_TRAIL} WHERE seq > {last}")
            }
            transaction.set_rollback(True)
        return Reply(reply.status_code, text, reply.get("Location", ""), changed)


def _rows(statement):
    """It runs twice for each of thousands of requests, and the ORM would cost a tenth of one."""
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall()


def _body(reply):
    data = b"".join(reply.streaming_content) if reply.streaming else reply.content
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as bundle:
            data = b"\n".join(map(bundle.read, bundle.namelist()))
    return data.decode(errors="replace")
