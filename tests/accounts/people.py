"""What the tests of people and of signing in share."""

import re

from django.test import Client

from timetravel.accounts.users import find_user, grants_of, set_roles
from timetravel.audit.events import SHELL
from timetravel.audit.log import details_of
from timetravel.models import AuditEntry, AuditPayload, Source

PASSWORD = "a long enough phrase"


def sources(*names):
    return [Source.objects.create(name=name, kind="push") for name in names]


def person(name, *roles, source=None):
    """Somebody who has chosen a password."""
    user = set_roles(actor=SHELL, name=name, roles=roles, source=source)
    user.set_password(PASSWORD)
    user.save()
    return user


def client_of(user):
    client = Client()
    client.force_login(user)
    return client


def is_signed_in(client):
    return client.get("/account/").status_code == 200


def roles_of(name):
    return {
        (grant.role, grant.source and grant.source.name) for grant in grants_of(find_user(name))
    }


def secret_in(response):
    return re.search(r'id="secret"[^>]* value="([^"]+)"', response.text)[1]


def entries(event):
    return [details_of(entry) for entry in AuditEntry.objects.filter(event=event).order_by("seq")]


def trail_text():
    return "\n".join(AuditPayload.objects.values_list("text", flat=True))
