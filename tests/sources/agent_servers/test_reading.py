"""What a server's threads become in the archive, beyond the contract that all backends share."""

from tests.archive.reading import head, ingest, picture, report, thread
from tests.audit.retention.support import erase_thread, tables_with
from tests.sources.peers import ServerPeer
from tests.sources.test_contract import archived, closures
from tests.support.agent_servers import on_both_servers
from tests.support.api import Api
from tests.support.gateway import Reply, gateway_to
from tests.support.pages import compact
from tests.support.reviews import signed_in
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.bundles.actions import bundle_file, import_bundle
from timetravel.audit.events import SHELL
from timetravel.audit.external_changes import notice_outside
from timetravel.audit.seals.actions import seal
from timetravel.audit.seals.verification import check_everything
from timetravel.formats.values import plain
from timetravel.models import Graph, Review, Revision, Thread
from timetravel.reviews.context import ReviewContext
from timetravel.sources.actions import remove_source
from timetravel.sources.sync import sync_source, sync_thread

APPROVAL = {"decisions": [{"type": "approve"}]}
UNTOLD = {"unreadable": "not given by the server's API"}
TABS = ("conversation", "changes", "state", "tasks", "diagram", "blame", "metadata", "logs")


def answers(thread_id):
    history = ArchivedHistory(thread(thread_id))
    keys = [stored.key for stored in history.thread.checkpoint_set.order_by("checkpoint_id")]
    return plain([answer for key in keys for task in history.tasks(key) for answer in task.answers])


@on_both_servers
def test_an_agents_thread_works_as_any_other(archive, server):
    source = ingest(server.url)
    asked = {"messages": [{"role": "user", "content": "Dented kettle, password=swordfish9"}]}
    agent, inside = server.start("agent", asked), server.start("delegating")
    server.call("PATCH", f"/threads/{agent}", {"metadata": {"customer": "C-9"}})
    sync_source(source)
    for thread_id in (agent, inside):
        review = Review.objects.get(thread__thread_id=thread_id, status="open")
        assert review.interrupt.id == server.state(thread_id)["interrupts"][0]["id"]
        assert [call.name for call in ReviewContext(review).calls.calls] == ["refund"]
    seal()
    server.run(agent, "agent", command={"resume": APPROVAL})
    server.run(inside, "delegating", command={"resume": APPROVAL})
    sync_source(source)
    assert archived(inside) == ServerPeer(server).history(inside)
    for thread_id in (agent, inside):
        assert [closure for _, closure in closures(thread_id)] == ["answered_elsewhere"]
        assert answers(thread_id) == [UNTOLD if server.kind == "aegra" else APPROVAL]
    assert notice_outside() == 2
    assert head(agent)["types"]["/messages/1"] == "langchain_core.messages.ai.AIMessage"

    api, found = Api(), thread(agent)
    for query in ({"q": "dented kettle"}, {"key": "customer=C-9"}, {"graph": "agent"}):
        (listed,) = api.get("threads/", **query)[1]["results"]
        assert (listed["thread_id"], listed["lossless"]) == (agent, False)
    assert listed["metadata"].keys() == {"assistant_id", "customer", "graph_id", "order_id"}
    assert "Refunded 900 cents" in str(api.get(f"threads/{found.pk}/conversation/"))
    assert "'tools'" in str(api.get(f"threads/{found.pk}/blame/", field="messages"))
    viewer, url = signed_in("viewer"), found.get_absolute_url()
    for tab in TABS:
        page = compact(viewer.get(url, {"tab": tab}))
        assert "JSON from an API" in page
        assert "swordfish9" not in page
    inner = thread(inside).checkpoint_set.exclude(ns="").last()
    place = {"tab": "state", "ns": inner.ns, "checkpoint": inner.checkpoint_id}
    assert "Shown in part" in viewer.get(thread(inside).get_absolute_url(), place).text

    seal()
    before, revisions = picture(source), Revision.objects.count()
    sync_source(source, full=True)
    assert (picture(source), Revision.objects.count()) == (before, revisions)
    checked = check_everything()
    assert (checked.findings, checked.left_store, checked.unsealed) == ([], [], 0)
    assert "not the stored bytes" in checked.unchecked[0]

    with bundle_file(actor=SHELL, thread=found) as file:
        import_bundle(actor=SHELL, file=file, filename="evidence.zip", name="evidence")
    copy = Thread.objects.get(source__name="evidence")
    assert (copy.status, copy.shapes) == ("done", found.shapes)
    remove_source(actor=SHELL, source=copy.source)
    erase_thread(agent)
    sync_source(source, full=True)
    assert not Thread.objects.filter(thread_id=agent).exists()
    assert not tables_with("Dented kettle")


@on_both_servers
def test_breakpoints_diagrams_and_fields_come_from_each_threads_own_server(archive, server):
    stopped, nested, spread = map(server.start, ("breakpoint", "nested", "spread"))
    by_run = server.start("unasked", interrupt_before=["receipt"])
    other = {"nodes": ["alien"], "edges": [], "before": [], "after": [], "fields": {}}
    Graph.objects.create(name="nested", state="ready", info={"levels": {"": other}})
    source = ingest(server.url)
    assert closures(stopped) == [("Paused before pay", "")]
    # Aegra does not say which breakpoints a run was given.
    assert closures(by_run) == [("Paused before receipt", "")] * (server.kind != "aegra")
    assert archived(spread) == ServerPeer(server).history(spread)
    assert ["part", "part"] in [step.next for step in archived(spread).values()]

    with gateway_to(server.url) as second:
        drawing = {"nodes": [{"id": "elsewhere"}], "edges": []}
        second.rule = lambda asked: Reply(200, drawing) if "/graph" in asked.path else None
        twin = ingest(second.url, name="second").threads.get(thread_id=nested)
    api, review = Api(), Review.objects.get(thread__thread_id=nested, thread__source=source)

    def drawn(found, **place):
        return {
            node["name"] for node in api.get(f"threads/{found.pk}/diagram/", **place)[1]["nodes"]
        }

    assert drawn(review.thread) == {"__start__", "open_case", "inner", "close_case", "__end__"}
    assert "receipt" in drawn(review.thread, ns=review.ns, checkpoint_id=review.checkpoint_id)
    assert "elsewhere" in drawn(twin)
    fields = ReviewContext(review).fields
    assert (fields["note"].is_set, fields["note"].schema) == (False, {"type": "string"})
    assert (fields["amount"].value, fields["log"].type) == (250, "list[str]")


@on_both_servers
def test_a_step_is_followed_through_an_edit_a_crash_and_a_retry(archive, server):
    paying, editing = server.start("payment"), server.start("payment")
    source = ingest(server.url)
    seal()
    paused = head(editing)["id"]
    server.run(editing, "payment", command={"resume": True, "update": {"amount": 100}})
    with server.fault("fail", paying):
        server.run(paying, "payment", command={"resume": True, "update": {"amount": 7}})
    sync_source(source)
    # The step that was reviewed keeps what was reviewed, and one that can still run is up to date.
    assert archived(editing)["", paused].values["amount"] == 250
    assert head(editing)["values"]["amount"] == 100
    assert (report(paying)["status"], head(paying)["values"]["amount"]) == ("failed", 7)
    assert head(paying)["errors"][0]["error"] == "ConnectionError('the bank is down')"
    seal()

    server.run(paying, "payment", checkpoint={"checkpoint_ns": ""})
    server.call("POST", f"/threads/{editing}/state", {"values": {"note": "later"}})
    for thread_id in (paying, editing):
        sync_thread(thread(thread_id))  # Aegra lists no change for the edit
    assert (report(paying)["status"], head(editing)["values"]["note"]) == ("done", "later")
    before = picture(source)
    sync_source(source, full=True)
    assert picture(source) == before
    assert check_everything().findings == []


def test_history_stays_as_it_was_read_when_the_graphs_code_changes(archive, server, gateway):
    done = server.start("unasked")
    source = ingest(gateway.url)
    before = picture(source)
    history = server.call("POST", f"/threads/{done}/history", {"limit": 100})
    renamed = [entry | {"tasks": [], "values": {"other": 1}} for entry in history]
    gateway.rule = lambda asked: Reply(200, renamed) if asked.path.endswith("/history") else None
    sync_source(source, full=True)
    assert picture(source) == before
