import pytest
from langchain_core.messages import HumanMessage
from langgraph.types import Command

from tests.corpus import graphs
from tests.support.archives import on_both_archives
from timetravel.archive.compressing import expand
from timetravel.errors import Conflict
from timetravel.models import AuditEntry, Checkpoint, Item, Review, Revision, Run, Thread, Write

SECRET = "the parcel smelled of burnt lavender " * 5


def events():
    found = AuditEntry.objects.filter(event__startswith="thread.").order_by("seq")
    return list(found.values_list("event", flat=True))


def archive_holds(text):
    rows = [row.stored for model in (Checkpoint, Write, Revision) for row in model.objects.all()]
    rows += [item.data for item in Item.objects.all()]
    return any(text.encode() in expand(row) for row in rows)


@on_both_archives
def test_deleting_a_thread_leaves_only_its_audit_entry(saver, bind, config, transfer):
    bind("approval").invoke(transfer | {"note": SECRET}, config())
    saver.delete_thread("t-1")
    assert not any(model.objects.exists() for model in (Thread, Checkpoint, Write, Item, Review))
    assert events() == ["thread.erased"]


@on_both_archives
def test_pruning_removes_old_values_and_keeps_the_question(saver, bind, config, transfer):
    graph = bind("approval")
    graph.invoke(transfer | {"note": SECRET}, config())
    graph.invoke({"note": "harmless " * 30}, config())
    review = Review.objects.get(status="open")
    assert archive_holds(SECRET)
    saver.prune(["t-1"])
    assert not archive_holds(SECRET)
    assert Thread.objects.get().checkpoint_count == 1
    assert Review.objects.get(status="open") == review
    assert events()[-1] == "thread.pruned"
    resumed = graph.invoke(Command(resume=True), config())
    assert (resumed["outcome"], resumed["note"]) == ("sent", "harmless " * 30)


def test_a_thread_paused_in_a_subgraph_resumes_after_pruning(saver, bind, config, transfer):
    bind("nested").invoke(transfer, config())
    saver.prune(["t-1"])
    assert (Checkpoint.objects.count(), Review.objects.get().status) == (2, "open")
    assert bind("nested").invoke(Command(resume=True), config())["log"].count("paid") == 1


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("turns", [1, 2, 3, 4])
def test_pruning_keeps_a_delta_channel_whole(saver, bind, config, turns, edited):
    graph = bind(graphs.delta)
    for _ in range(turns):
        graph.invoke(graphs.GO, config())
    if edited:
        graph.update_state(config(), {"topic": "edited"})
    before, count = graph.get_state(config()).values, Checkpoint.objects.count()
    saver.prune(["t-1"])
    assert graph.get_state(config()).values == before
    assert len(before["log"]) >= 3 * turns
    assert turns == 1 or Checkpoint.objects.count() < count


def test_deleting_a_run_that_a_delta_channel_needs_is_refused(saver, bind, config):
    graph = bind(graphs.delta_chat)
    for run in ("first", "second"):
        graph.invoke({"messages": [HumanMessage(run, id=run)]}, config(run_id=run))
    before = graph.get_state(config()).values
    with pytest.raises(Conflict, match="DeltaChannel"):
        saver.delete_for_runs(["first"])
    assert graph.get_state(config()).values == before
    saver.delete_for_runs(["second"])
    assert graph.get_state(config()).values["messages"] == before["messages"][:2]
    saver.delete_for_runs(["first"])
    assert events() == ["thread.pruned", "thread.erased"]


@pytest.mark.parametrize("status", ["queued", "running", "unknown"])
def test_nothing_is_deleted_while_a_live_run_holds_a_thread(saver, bind, config, transfer, status):
    for thread_id in ("free", "held"):
        bind("approval").invoke(transfer, config(thread_id, run_id="r"))
    thread, count = Thread.objects.get(thread_id="held"), Checkpoint.objects.count()
    Run.objects.create(kind="decision", live=True, thread=thread, status=status)
    for delete in (
        lambda: saver.delete_thread("held"),
        lambda: saver.prune(["free", "held"]),
        lambda: saver.prune(["free", "held"], strategy="delete"),
        lambda: saver.delete_for_runs(["r"]),
    ):
        with pytest.raises(Conflict, match="not finished or settled"):
            delete()
    assert (Checkpoint.objects.count(), events()) == (count, [])


def test_a_copy_resumes_on_its_own_and_never_overwrites_a_thread(saver, bind, config, transfer):
    graph = bind("nested")
    graph.invoke(transfer, config())
    saver.copy_thread("t-1", "t-2")
    assert graph.invoke(Command(resume=True), config("t-2"))["outcome"] == "sent"
    assert Review.objects.get(status="open").thread.thread_id == "t-1"
    for target in ("t-1", "t-2"):
        with pytest.raises(Conflict, match="exists already"):
            saver.copy_thread("t-1", target)
    assert events() == ["thread.copied"]


def test_one_string_is_not_taken_for_a_list_of_ids(saver):
    with pytest.raises(TypeError):
        saver.prune("abc", strategy="delete")
    with pytest.raises(ValueError, match="not a strategy"):
        saver.prune(["abc"], strategy="oldest")
