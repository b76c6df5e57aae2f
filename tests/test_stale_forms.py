"""A form that was left open in another tab overwrites no newer change."""

import re

from tests.support.reviews import signed_in
from timetravel import conf
from timetravel.audit.events import SHELL
from timetravel.models import Complaint, Source
from timetravel.sources.actions import attach_configured, change_source


def settings_form(client):
    """What a browser would send for the source's settings, with nothing changed."""
    html = client.get("/sources/").text.partition("Settings and removal")[2].partition("</form>")[0]
    form = {"action": "settings", "graph": "".join(re.findall(r'value="(\w+)" selected', html))}
    form |= dict.fromkeys(re.findall(r'type="checkbox" name="(\w+)" checked', html), "on")
    return form | dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', html))


def save(client, form):
    return client.post(f"/sources/{Source.objects.get().pk}/", form, follow=True).text


def flags():
    return Source.objects.values_list("read_only", "follow_deletions", "graph").get()


def test_a_sources_form_saves_only_what_was_changed_on_it(reviews):
    admin = signed_in("admin")
    stale = settings_form(admin)
    save(admin, stale | {"read_only": "on", "graph": "transfer"})
    assert "was changed elsewhere" in save(admin, stale | {"follow_deletions": "on"})
    assert flags() == (True, True, "transfer")

    stale = settings_form(admin)
    save(admin, {name: value for name, value in stale.items() if name != "follow_deletions"})
    save(admin, stale)
    assert flags() == (True, False, "transfer")


def test_two_choices_of_a_sources_graph_conflict_and_nothing_is_saved(reviews):
    admin = signed_in("admin")
    stale = settings_form(admin)
    save(admin, stale | {"graph": "transfer"})
    assert "Nothing was saved" in save(admin, stale | {"graph": "form", "read_only": "on"})
    assert flags() == (False, False, "transfer")


def test_a_sources_graph_that_is_not_loaded_survives_a_save(reviews):
    change_source(actor=SHELL, source=reviews.source, graph="absent")
    admin = signed_in("admin")
    save(admin, settings_form(admin) | {"read_only": "on"})
    assert flags() == (True, False, "absent")


def test_a_restart_does_not_turn_off_read_only_that_an_admin_turned_on(reviews):
    attach_configured("bank", conf.SourceConfig(read_only=True))
    attach_configured("bank", conf.SourceConfig())
    assert flags()[0] is False
    admin = signed_in("admin")
    save(admin, settings_form(admin) | {"read_only": "on"})
    attach_configured("bank", conf.SourceConfig(graph="transfer"))
    assert flags() == (True, False, "transfer")


def test_a_threads_graph_is_not_chosen_over_a_colleagues_choice(reviews):
    url, reviewer = f"/threads/{reviews.pause('transfer').thread_id}/graph/", signed_in("reviewer")
    replies = [reviewer.post(url, {"graph": name, "was": ""}) for name in ("transfer", "form")]
    assert ([reply.status_code for reply in replies], reviews.thread().graph) == (
        [302, 409],
        "transfer",
    )


def test_a_complaints_reference_is_not_renamed_over_a_colleagues(reviews):
    url, reviewer = f"/threads/{reviews.pause('transfer').thread_id}/notes/", signed_in("reviewer")
    reviewer.post(url, {"action": "thread", "text": "first", "reference": "C-1", "was": ""})
    stale = reviewer.post(url, {"action": "thread", "text": "mine", "reference": "C-2", "was": ""})
    assert (stale.status_code, Complaint.objects.get().reference) == (409, "C-1")
    assert all(kept in stale.text for kept in ("mine", 'value="C-2"', 'name="was" value="C-1"'))


def test_release_on_an_old_page_leaves_a_colleagues_claim_alone(reviews):
    review, first, second = reviews.pause("transfer"), signed_in("reviewer"), signed_in("admin")
    url = f"/reviews/{review.pk}/team/"
    first.post(url, {"do": "claim"})
    second.post(url, {"do": "take-over"})
    assert first.post(url, {"do": "release"}).status_code == 409
    review.refresh_from_db()
    assert review.holder_name == "admin"
