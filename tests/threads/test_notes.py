"""Notes are corrected, withdrawn, found and paged, on the page and in the API."""

from django.test import Client
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from tests.audit.retention.support import tables_with
from tests.support.archives import on_both_archives
from tests.support.pages import hidden_inputs
from tests.support.reviews import signed_in
from timetravel.accounts.tokens import create_token
from timetravel.archive.erasure import erase_thread
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.search_index import index_again
from timetravel.audit.events import SHELL, Event
from timetravel.audit.retention.compaction import compact_now
from timetravel.formats.cipher import KEY_VARIABLE
from timetravel.models import AuditEntry, Complaint, Note, Passage, Thread
from timetravel.threads.actions import add_note, correct_note, withdraw_note
from timetravel.threads.search import Search


def found(text):
    return [thread.thread_id for thread in Thread.objects.filter(Search(text).threads)]


def events():
    entries = AuditEntry.objects.filter(event__startswith="thread.note").order_by("seq")
    return list(entries.values_list("event", flat=True))


def test_the_author_corrects_a_note_and_an_admin_withdraws_it(reviews):
    thread = reviews.pause("transfer").thread.get_absolute_url()
    author, colleague, admin = map(signed_in, ("reviewer", "engineer", "admin"))
    author.post(f"{thread}notes/", {"action": "step", "text": "Stale rate, api_key=HUSH1"})
    url = f"/notes/{Note.objects.get().pk}/"
    assert [url in each.get(thread).text for each in (author, colleague, admin)] == [1, 0, 1]
    form = {"action": "correct", "text": "Wrong rate, api_key=**********", "was": ""}
    assert "HUSH" not in author.get(url).text
    assert [each.post(url, form).status_code for each in (colleague, admin)] == [403, 403]
    assert colleague.post(url, {"action": "withdraw"}).status_code == 403

    assert author.post(url, form).status_code == 302
    assert Note.objects.get().text == "Wrong rate, api_key=HUSH1"
    stale = author.post(url, form | {"text": "From an old tab"})
    assert stale.status_code == 409 and "From an old tab" in stale.text
    assert hidden_inputs(stale)["was"] == Note.objects.get().version

    shown = admin.post(url, {"action": "withdraw"}, follow=True).text
    assert "Withdrawn by admin" in shown and "Wrong rate" not in shown
    assert author.post(url, form | {"was": Note.objects.get().version}).status_code == 409
    assert events() == [Event.NOTE_ADDED, Event.NOTE_CORRECTED, Event.NOTE_WITHDRAWN]
    report = admin.post(f"{thread}evidence/report/").text
    assert "(Withdrawn by admin" in report and "Wrong rate" in report and "HUSH" not in report


def test_the_api_corrects_and_withdraws_by_the_same_rules(reviews):
    notes = f"/api/v1/threads/{reviews.pause('transfer').thread_id}/notes/"
    tokens = (create_token(actor=SHELL, name=name, role="reviewer") for name in "ab")
    author, other = (Client(headers={"Authorization": f"Bearer {token}"}) for token in tokens)
    url = f"/api/v1/notes/{author.post(notes, {'text': 'one'}, 'application/json').json()['id']}/"
    assert other.patch(url, {"text": "two"}, "application/json").status_code == 403
    assert author.patch(url, {"text": " "}, "application/json").status_code == 400
    corrected = author.patch(url, {"text": "two"}, "application/json").json()
    assert (corrected["text"], bool(corrected["changed_at"])) == ("two", True)
    assert [each.delete(url).status_code for each in (other, author, author)] == [403, 204, 409]
    (listed,) = other.get(notes).json()["results"]
    assert listed["text"] == "" and "a" in listed["withdrawn_by"]


@on_both_archives
def test_search_finds_what_a_note_says_and_not_what_it_said_or_masks(reviews):
    thread = reviews.pause("transfer", note="zqshared").thread
    note = add_note(actor=SHELL, thread=thread, text="zqfirst thought, api_key=zqsecret")
    assert (found("zqfirst thought"), found("zqsecret")) == (["t-1"], [])
    viewer = signed_in("viewer")
    assert "a note" in viewer.get("/threads/", {"q": "zqfirst"}, follow=True).text
    assert "· a note" in viewer.get(thread.get_absolute_url(), {"find": "zqfirst"}).text

    correct_note(actor=SHELL, note=note, text="zqsecond")
    index_again(ArchivedHistory(thread))
    assert (found("zqfirst"), found("zqsecond")) == ([], ["t-1"])
    withdraw_note(actor=SHELL, note=add_note(actor=SHELL, thread=thread, text="zqshared"))
    withdraw_note(actor=SHELL, note=note)
    assert (found("zqshared"), found("zqsecond")) == (["t-1"], [])

    add_note(actor=SHELL, thread=thread, text="zqlast", step=thread.head)
    assert Search("zqlast").hits([thread])[thread.pk].key == thread.head
    erase_thread(actor=SHELL, thread=thread, reason="Asked to")
    compact_now(actor=SHELL)
    assert (Passage.objects.count(), list(tables_with("zqsecond"))) == (0, [])


def test_an_encrypted_threads_notes_stay_encrypted_and_out_of_the_index(reviews, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "k" * 32)
    reviews.app.saver.serde = EncryptedSerializer.from_pycryptodome_aes()
    note = add_note(actor=SHELL, thread=reviews.pause("approval").thread, text="zqfirst")
    assert correct_note(actor=SHELL, note=note, text="zqsecond").text == "zqsecond"
    assert (found("zqsecond"), [*tables_with("zqfirst"), *tables_with("zqsecond")]) == ([], [])


def test_notes_are_paged_and_only_their_own_buttons_file_one(reviews):
    thread, reviewer = reviews.pause("transfer").thread, signed_in("reviewer")
    url = thread.get_absolute_url()
    Note.objects.bulk_create(Note(thread=thread, text=f"[{n}]", actor="shell") for n in range(102))
    newest, oldest = (reviewer.get(url, {"notes": number}).text for number in ("x", 2))
    assert all(text in newest for text in ("102 notes", "[2]", "[101]", "notes=2#notes"))
    assert "[1]" not in newest and "[2]" not in oldest
    assert oldest.index("[0]") < oldest.index("[1]") < oldest.index("Newer notes")

    form = {"action": "save", "reference": "C-1", "was": "", "text": "Half a thought"}
    reply = reviewer.post(f"{url}notes/", form)
    assert (Note.objects.count(), Complaint.objects.get().reference) == (102, "C-1")
    assert "Half a thought</textarea>" in reply.text and hidden_inputs(reply)["was"] == "C-1"
