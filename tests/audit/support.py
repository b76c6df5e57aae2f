from timetravel.audit.events import SHELL, Actor
from timetravel.audit.filters import TrailFilter
from timetravel.audit.log import details_of
from timetravel.audit.seals.verification import check_everything
from timetravel.audit.trail import entries_for
from timetravel.models import AuditEntry
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source

SECRET = "sk-planted-secret"
AUDITOR = Actor("user:7", "auditor-1", frozenset({"auditor"}))


def attached(app, name="bank"):
    source = attach(actor=SHELL, address=app.address, name=name)
    sync_source(source)
    return source


def findings(**options):
    return [found.text for found in check_everything(**options).findings]


def recorded(event):
    return [details_of(entry) for entry in AuditEntry.objects.filter(event=event).order_by("seq")]


def body(response):
    assert response.status_code == 200
    return b"".join(response.streaming_content)


def selected(**filters):
    return TrailFilter(filters, entries_for(SHELL)).selection()
