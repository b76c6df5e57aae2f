"""A store that a server owns: recognising it, and reading it together with that server."""

import subprocess

import pytest
from django.core.management import CommandError, call_command

from tests.support import bank
from tests.support.agent_servers import run_server
from tests.support.reviews import REVIEWER, signed_in
from tests.support.served_reviews import work_off
from tests.support.servers import program
from timetravel.archive.status import derive_threads
from timetravel.audit.events import SHELL
from timetravel.audit.retention.trimming import why_thread_untouchable
from timetravel.errors import Conflict, Invalid
from timetravel.models import Review, Source, Thread
from timetravel.reviews.actions import decide
from timetravel.reviews.validation import Proposal
from timetravel.runs.live_actions.preconditions import why_not_live
from timetravel.sources.actions import attach, pair
from timetravel.sources.sync import sync_source


def attached(*addresses, **options):
    for address in addresses:
        sync_source(source := attach(actor=SHELL, address=address, **options))
    return source


def approve(review):
    run = decide(actor=REVIEWER, review=review, proposal=Proposal(answer=True))
    work_off()
    run.refresh_from_db()
    return run


def test_aegras_postgres_alone_is_read_with_its_keys_and_never_changed(archive, aegra, capsys):
    thread_id = aegra.emptied().start("payment", context={"tenant": "acme", "api_key": "sk-1"})
    source = attached(aegra.database)
    aegra.call("PATCH", f"/threads/{thread_id}", {"metadata": {"ticket": "T-1"}})
    sync_source(source)
    derive_threads(Thread.objects.all())

    thread, review = Thread.objects.get(), Review.objects.get()
    wanted = {"graph_id": "payment", "order_id": "ORD-7", "tenant": "acme", "ticket": "T-1"}
    assert thread.keys | wanted == thread.keys
    assert not thread.keys.keys() & {"user_id", "user_display_name", "owner"}
    assert "sk-1" not in str([thread.keys, *thread.former_keys.values_list("value")])
    found = signed_in("viewer").get("/threads/", {"q": "order_id:ORD-7"}, follow=True)
    assert thread_id in found.text
    with pytest.raises(Invalid, match=r"run by Aegra.*--server URL"):
        approve(review)
    assert "behind that server's back" in why_not_live(thread)
    assert "behind that server's back" in why_thread_untouchable(thread)

    # An earlier release did not note the owner.
    Source.objects.update(owner="")
    with pytest.raises(CommandError):
        call_command("doctor")
    assert "This thread is run by Aegra" in capsys.readouterr().out

    client = signed_in("admin")
    client.post(f"/sources/{source.pk}/", {"action": "pair", "server": aegra.url})
    assert approve(review).status == "succeeded"
    assert (len(aegra.payments(thread_id)), aegra.status(thread_id)) == (1, "idle")


@pytest.mark.parametrize("order", ["store first", "server first"])
def test_both_addresses_become_one_source_in_either_order(archive, aegra, order):
    decided, waiting = aegra.emptied().start("payment"), aegra.start("payment")
    first, second = [aegra.database, aegra.url][:: 1 if order == "store first" else -1]
    source = attached(first)
    review = Review.objects.get(thread__thread_id=waiting)
    if order == "server first":
        assert approve(Review.objects.get(thread__thread_id=decided)).status == "succeeded"
        call_command("audit", "seal")

    assert attached(second, first, second) == source == Source.objects.get()

    source.refresh_from_db()
    assert (source.kind, source.server_url, source.owner) == ("postgres", aegra.url, "Aegra")
    assert (Thread.objects.count(), Review.objects.count()) == (2, 2)
    assert approve(review).status == "succeeded"
    assert len(aegra.payments(waiting)) == 1
    call_command("audit", "verify")


def test_a_copy_or_a_strangers_store_is_not_paired(archive, aegra, postgres, app):
    aegra.emptied().start("payment")
    app.start("approval")
    with pytest.raises(Conflict, match="does not write to this store"):
        attach(actor=SHELL, address=app.address, server=aegra.url)
    assert not Source.objects.exists()

    by_api = attached(aegra.url)
    with postgres.database() as copy:
        dump = subprocess.check_output([program("pg_dump"), aegra.database])
        subprocess.run([program("psql"), "-q", copy], input=dump, check=True, capture_output=True)
        with pytest.raises(Conflict, match="give it a name of its own"):
            attach(actor=SHELL, address=copy)
        backup = attach(actor=SHELL, address=copy, name="backup")
        assert (backup.read_only, backup.server_url) == (True, "")
        with pytest.raises(Conflict, match=f"already attached, as '{by_api.name}'"):
            pair(actor=SHELL, source=backup, server=aegra.url)


def test_aegra_lets_only_its_owner_resume_a_thread_that_its_tables_show(archive, shared_server):
    aegra = shared_server("aegra", auth=True)
    thread_id = aegra.emptied().start("payment")
    attached(aegra.database, server=aegra.url, headers={"x-api-key": "key-desk"})

    run = approve(review := Review.objects.get(thread__thread_id=thread_id))

    review.refresh_from_db()
    assert (run.status, review.status, aegra.payments(thread_id)) == ("refused", "open", [])
    assert "only a thread's owner" in run.error


def test_an_agent_servers_own_sqlite_file_is_resumed_only_through_it(archive, tmp_path):
    saver = {"path": "./saver.py:checkpointer"}
    with run_server("langgraph", tmp_path, checkpointer=saver) as server:
        thread_id = server.start("payment", context={"tenant": "acme"})
        source = attached(path := str(tmp_path / "checkpoints.sqlite"))
        assert Thread.objects.get().keys.keys() == {
            "assistant_id",
            "graph_id",
            "order_id",
            "tenant",
        }
        with pytest.raises(Invalid, match=r"run by an Agent Server.*--server URL"):
            approve(review := Review.objects.get())

        assert attached(path, server=server.url) == source
        assert approve(review).status == "succeeded"
        assert [payment["tenant"] for payment in server.payments(thread_id)] == ["acme"]
        assert (server.status(thread_id), Thread.objects.get().standing) == ("idle", "done")


def test_an_agent_servers_checkpoints_are_known_by_its_metadata_and_not_by_common_names(reviews):
    def pause(thread_id, **metadata):
        config = reviews.app.config(thread_id, **metadata)
        reviews.app.graph(bank.approval).invoke({"amount": 1, "risk_score": 0.1}, config)
        reviews.sync()
        return reviews.waiting(thread_id)[0]

    common = {"graph_id": "approval", "run_id": "r-1", "assistant_id": "a-1", "user_id": "u-1"}
    assert reviews.carry_out(pause("own", **common), answer=True).status == "succeeded"

    review = pause("served", **common, langgraph_api_version="0.16.7")
    with pytest.raises(Invalid, match="run by an Agent Server"):
        reviews.decide(review, answer=True)
    assert "behind that server's back" in why_thread_untouchable(reviews.thread("served"))
    page = signed_in("reviewer").get(review.get_absolute_url()).text
    assert "run by an Agent Server" in page and "Which graph wrote this thread" not in page

    # The application has left its server since.
    assert reviews.carry_out(pause("served"), answer=True).status == "succeeded"
