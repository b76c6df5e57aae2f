"""Adding notes and marking complaints, with which a colleague can take over from a link."""

from django.db import transaction
from django.utils import timezone

from timetravel.accounts.permissions import Permission, require
from timetravel.archive.status import lock_thread
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Invalid
from timetravel.formats.rows import Key
from timetravel.models import Complaint, Note, Thread

MAX_NOTE = 10_000
MAX_REFERENCE = 200


@transaction.atomic
def add_note(*, actor: Actor, thread: Thread, text: str, step: Key | None = None) -> Note:
    require(actor, Permission.ANNOTATE, thread.source)
    text = text.replace("\r\n", "\n").strip()
    if not text or len(text) > MAX_NOTE:
        raise Invalid(f"A note must be 1 to {MAX_NOTE:,} characters.", field="text")
    ns, checkpoint_id = step or ("", "")
    if step and not thread.checkpoint_set.filter(ns=ns, checkpoint_id=checkpoint_id).exists():
        raise Invalid("This thread has no such checkpoint.", field="checkpoint_id")
    note = thread.notes.create(
        ns=ns, checkpoint_id=checkpoint_id, text=text, actor=actor.key, actor_name=actor.name
    )
    details = {"note": text, "checkpoint_id": checkpoint_id}
    record(Event.NOTE_ADDED, actor=actor, thread=thread, details=details)
    return note


@transaction.atomic
def mark_complaint(
    *,
    actor: Actor,
    thread: Thread,
    reference: str | None = None,
    was: str | None = None,
    resolved: bool | None = None,
) -> Complaint:
    """Open or change a thread's complaint. Whatever is not given stays as it is.

    `was` is the reference that the person was looking at, if the caller knows it.
    """
    require(actor, Permission.ANNOTATE, thread.source)
    if reference is not None and len(reference) > MAX_REFERENCE:
        raise Invalid(f"A reference is limited to {MAX_REFERENCE} characters.", field="reference")
    lock_thread(thread.pk)
    complaint = Complaint.objects.filter(thread=thread).first() or Complaint(thread=thread)
    stale = was not in (None, complaint.reference)
    if stale and reference is not None and reference.strip() != complaint.reference:
        raise Conflict(
            f"{complaint.changed_by} set the reference to “{complaint.reference}” meanwhile. "
            "Send yours again to replace it."
        )
    complaint.reference = complaint.reference if reference is None else reference.strip()
    complaint.resolved = complaint.resolved if resolved is None else resolved
    complaint.changed_by, complaint.changed_at = actor.name, timezone.now()
    complaint.save()
    details = {"reference": complaint.reference, "resolved": complaint.resolved}
    record(Event.COMPLAINT_MARKED, actor=actor, thread=thread, details=details)
    return complaint
