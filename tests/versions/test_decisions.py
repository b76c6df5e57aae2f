"""Decisions in the application's interpreter, on each version of LangGraph."""

GRAPHS = "tests.versions.graphs"


def test_a_paused_thread_is_archived_with_its_graph(old):
    review = old.pause(f"{GRAPHS}:approval", {"amount": 250})
    assert (review.node, old.app.read()["questions"]) == ("pay", ["pay"])
