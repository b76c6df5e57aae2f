"""Notes and complaints, with which a colleague can take over from a link."""

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from timetravel.accounts.masking import restore_masked
from timetravel.accounts.permissions import Permission, may, require, visible
from timetravel.archive.search_index import index_notes
from timetravel.archive.status import lock_thread
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.formats.rows import Key
from timetravel.models import Complaint, Note, Thread

MAX_NOTE = 10_000
MAX_REFERENCE = 200


@transaction.atomic
def add_note(*, actor: Actor, thread: Thread, text: str, step: Key | None = None) -> Note:
    require(actor, Permission.ANNOTATE, thread.source)
    text, thread = _checked(text), lock_thread(thread.pk)
    ns, checkpoint_id = step or ("", "")
    if step and not thread.checkpoint_set.filter(ns=ns, checkpoint_id=checkpoint_id).exists():
        raise Invalid("This thread has no such checkpoint.", field="checkpoint_id")
    note = thread.notes.create(
        ns=ns, checkpoint_id=checkpoint_id, text=text, actor=actor.key, actor_name=actor.name
    )
    index_notes(thread, [note])
    details = {"note": text, "checkpoint_id": checkpoint_id}
    record(Event.NOTE_ADDED, actor=actor, thread=thread, details=details)
    return note


def _checked(text: str) -> str:
    text = text.replace("\r\n", "\n").strip()
    if not text or len(text) > MAX_NOTE:
        raise Invalid(f"A note must be 1 to {MAX_NOTE:,} characters.", field="text")
    return text


def notes_for(actor: Actor) -> QuerySet[Note]:
    """The notes of the threads on which the actor may write notes."""
    notes = Note.objects.select_related("thread__source")
    return visible(actor, notes, "thread__source", Permission.ANNOTATE)


def may_correct(actor: Actor, note: Note) -> bool:
    """Only its author may, since it stays under their name."""
    own = note.actor == actor.key and may(actor, Permission.ANNOTATE, note.thread.source)
    return own and not note.withdrawn_by


def may_withdraw(actor: Actor, note: Note) -> bool:
    administers = may(actor, Permission.ADMINISTER, note.thread.source)
    return may_correct(actor, note) or (administers and not note.withdrawn_by)


@transaction.atomic
def correct_note(*, actor: Actor, note: Note, text: str, was: str | None = None) -> Note:
    """Replace a note's text. `was` is the version that the person saw, if the caller knows it."""
    note = _standing(note)
    if not may_correct(actor, note):
        raise Forbidden("Only its author can correct a note. Add one of your own.")
    if was not in (None, note.version):
        raise Conflict("The note was corrected meanwhile. Send yours again to replace it.")
    note.require_readable()
    before, note.text = note.text, restore_masked(_checked(text), note.text, note.thread.source)
    if note.text != before:
        _save(actor, note, Event.NOTE_CORRECTED, {"note": note.text, "was": before})
    return note


@transaction.atomic
def withdraw_note(*, actor: Actor, note: Note) -> Note:
    """Take a note's text off the thread and out of search. The trail keeps it."""
    note = _standing(note)
    if not may_withdraw(actor, note):
        raise Forbidden("Only its author or an admin can withdraw a note.")
    note.require_readable()
    details = {"note": note.text, "written_by": note.actor_name}
    note.text, note.withdrawn_by = "", actor.name
    _save(actor, note, Event.NOTE_WITHDRAWN, details)
    return note


def _standing(note: Note) -> Note:
    """The note as it is under its thread's lock."""
    note = lock_thread(note.thread_id).notes.get(pk=note.pk)
    if note.withdrawn_by:
        raise Conflict(f"{note.withdrawn_by} has withdrawn this note.")
    return note


def _save(actor: Actor, note: Note, event: Event, details: dict[str, str]) -> None:
    note.changed_at = timezone.now()
    note.save()
    index_notes(note.thread, [note])
    details = details | {"checkpoint_id": note.checkpoint_id}
    record(event, actor=actor, thread=note.thread, details=details)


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
