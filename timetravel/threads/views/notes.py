"""Adding a note or marking a complaint on the thread page, and the page that changes a note."""

from django.contrib import messages
from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.accounts.permissions import Permission
from timetravel.archive.queries import thread_for
from timetravel.pages import Request, page, posted, show, shown_once, step_url
from timetravel.threads import actions
from timetravel.threads.forms import CorrectionForm, NotesForm

from .detail import ThreadPage


@page(Permission.ANNOTATE, methods="POST")
def annotate(request: Request, key: int) -> HttpResponse:
    """Add a note, or change the complaint. Only the note's own buttons file it."""
    view = ThreadPage(request, thread_for(request.actor, key, Permission.ANNOTATE))
    actor, form = request.actor, NotesForm(view.complaint, request.POST)
    data = form.require_valid()
    action, text, reference, was = data["action"], data["text"], data["reference"], data["was"]
    steps = {"step": data["step"] or view.selected.key, "selected": view.selected.key}
    noting, renamed = action in (*steps, "thread"), reference != (was or "")
    with form.showing_refusals(), transaction.atomic():
        if renamed or not noting:
            actions.mark_complaint(
                actor=actor,
                thread=view.thread,
                reference=reference if renamed else None,
                was=was,
                resolved={"resolve": True, "reopen": False}.get(action),
            )
        if noting:
            actions.add_note(actor=actor, thread=view.thread, text=text, step=steps.get(action))
    if form.errors:
        form.prepare_to_resend()
        return view.render(form)
    if not noting and text.strip() and not data["keeps_draft"]:
        # No script keeps the unsent note, so the reply does. Since that is kept, it is masked.
        view = ThreadPage(request, thread_for(actor, key), may_reveal=False)
        unsent = NotesForm(view.complaint, request.POST)
        unsent.prepare_to_resend()
        return shown_once(view.render(unsent))
    here = view.url(view.selected.key, notes="")
    return redirect(f"{view.thread.get_absolute_url()}{here}#notes")


@page(Permission.ANNOTATE, methods="GET POST")
def note_page(request: Request, key: int) -> HttpResponse:
    actor = request.actor
    note = actions.notes_for(actor).get(pk=key)
    thread, form = note.thread, CorrectionForm(note, posted(request))
    is_stored = thread.checkpoint_set.filter(**note.key._asdict()).exists()
    back = f"{thread.get_absolute_url()}{step_url(note.key) if is_stored else ''}#notes"
    if form.is_valid():
        with form.showing_refusals():
            text, was = form.cleaned_data["text"], form.cleaned_data["was"]
            if form.cleaned_data["action"] == "withdraw":
                actions.withdraw_note(actor=actor, note=note)
                messages.success(request, "The note is withdrawn.")
            else:
                actions.correct_note(actor=actor, note=note, text=text, was=was)
            return redirect(back)
        note.refresh_from_db()
        form.prepare_to_resend(note)
    return show(
        request,
        "threads/note",
        form.status,
        thread=thread,
        note=note,
        form=form,
        back=back,
        may_correct=actions.may_correct(actor, note),
        may_withdraw=actions.may_withdraw(actor, note),
    )
