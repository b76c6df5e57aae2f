import pytest
from django.contrib.auth import get_user_model
from django.test import Client

from tests.support.reviews import signed_in
from timetravel.accounts.tokens import create_token
from timetravel.accounts.users import set_roles
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.writer import write_rows
from timetravel.audit.events import SHELL
from timetravel.errors import Conflict
from timetravel.models import Item, Passage, Run, Source, Thread
from timetravel.sources.actions import attach, remove_source
from timetravel.sources.sync import sync_source


@pytest.fixture
def bank(archive, app):
    app.start("approval", note="a phrase to index")
    source = attach(actor=SHELL, address=app.address, name="bank")
    sync_source(source)
    return source


@pytest.fixture
def experiments(bank):
    source = Source.objects.create(name="bank's experiments", kind="experiments", origin=bank)
    thread = bank.threads.get()
    write_rows(source, [ArchivedHistory(thread).row(thread.head)], whole=[thread.thread_id])
    return source


def test_the_page_says_what_a_pushed_source_needs_and_turns_it_on(db):
    source, admin = Source.objects.create(name="agents", kind="push"), signed_in("admin")
    assert "Its reviews cannot be decided" in admin.get("/sources/").text
    admin.post(f"/sources/{source.pk}/", {"action": "settings", "hand_over": "on"})
    assert Source.objects.get().hand_over
    assert "Its reviews cannot be decided" not in admin.get("/sources/").text


def test_a_role_on_one_source_sees_no_other_and_nobody_sees_its_experiments(bank, experiments):
    Source.objects.create(name="payroll", kind="push")
    set_roles(actor=SHELL, name="scoped", roles=["viewer"], source=bank)
    person = Client()
    person.force_login(get_user_model().objects.get(username="scoped"))
    page = person.get("/sources/").text
    assert f'id="source-{bank.pk}"' in page and page.count('id="source-') == 1
    for scope, names in (([], ["bank", "payroll"]), (["bank"], ["bank"])):
        token = create_token(actor=SHELL, name=str(scope), role="viewer", sources=scope)
        reply = Client().get("/api/v1/sources/", headers={"Authorization": f"Bearer {token}"})
        assert [source["name"] for source in reply.json()["results"]] == names
    assert (
        signed_in("admin").post(f"/sources/{experiments.pk}/", {"action": "pause"}).status_code
        == 404
    )


def test_removing_a_source_leaves_nothing_of_its_experiments(bank, experiments):
    run = Run.objects.create(live=False, thread=experiments.threads.get(), status="running")
    with pytest.raises(Conflict, match="experiment that is running"):
        remove_source(actor=SHELL, source=bank)
    assert Thread.objects.count() == 2 and not Source.objects.filter(paused=True)
    run.delete()
    remove_source(actor=SHELL, source=bank)
    assert [model.objects.count() for model in (Source, Thread, Item, Passage)] == [0] * 4
