"""`doctor` fails when a waiting review could not be carried out, and says why."""

import io
from contextlib import nullcontext

import pytest
from django.core.management import CommandError, call_command

from timetravel.management.commands import doctor
from timetravel.models import Graph

RENAMED = """
from tests.support import bank
graph = bank.line(prepare=bank.assess, send=bank.confirm_and_pay).compile()
"""


@pytest.fixture
def examine(reviews, host, monkeypatch):
    """Whether `doctor` passed, and what it printed. It borrows the session's child process."""
    monkeypatch.setattr(doctor, "RunnerProcess", lambda: host)
    monkeypatch.setattr(doctor, "closing", nullcontext)

    def run(*graphs):
        printed = io.StringIO()
        try:
            call_command("doctor", *(f"--graph={graph}" for graph in graphs), stdout=printed)
        except CommandError:
            return False, printed.getvalue()
        return True, printed.getvalue()

    for thread_id in ("t-1", "t-2"):
        reviews.pause("approval", thread_id)
    return run


APPROVAL = "approval=tests.support.bank:approval"


@pytest.mark.slow
def test_it_passes_when_every_review_can_be_carried_out(examine):
    passed, printed = examine(APPROVAL)
    assert passed
    assert "is called with invoke" in printed
    assert "2 waiting reviews can be carried out" in printed


@pytest.mark.slow
def test_one_review_of_another_graph_is_enough_to_fail(examine, reviews):
    reviews.pause("form", "t-3")
    passed, printed = examine(APPROVAL)
    assert not passed
    assert "thread t-3 could not be carried out: No loaded graph has this thread's nodes" in printed


@pytest.mark.slow
def test_a_renamed_node_is_named(examine, reviews):
    reviews.source.graph = "renamed"
    reviews.source.save()
    (file := reviews.app.folder / "renamed_bank.py").write_text(RENAMED)
    passed, printed = examine(f"renamed={file}:graph")
    assert not passed
    assert "t-1 and 1 more could not be carried out" in printed
    assert "would not run the pending node 'confirm'" in printed


@pytest.mark.slow
def test_with_no_graph_named_it_goes_by_what_the_server_loaded(examine):
    assert examine()[0]
    Graph.objects.update(state=Graph.State.ABSENT)
    passed, printed = examine()
    assert (passed, "No graph is loaded" in printed) == (False, True)


def test_a_source_that_is_read_only_on_purpose_is_no_fault(examine, reviews):
    Graph.objects.update(state=Graph.State.ABSENT)
    reviews.source.read_only = True
    reviews.source.save()
    assert examine()[0]


@pytest.mark.parametrize("app", ["postgres"], indirect=True)
def test_a_store_that_cannot_be_written_fails(examine, app):
    name = app.address.rpartition("/")[2].partition("?")[0]
    app.execute(f'ALTER DATABASE "{name}" SET default_transaction_read_only = on')
    passed, printed = examine(APPROVAL)
    assert (passed, "The database is read-only for this role" in printed) == (False, True)
