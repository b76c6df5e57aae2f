import re
from dataclasses import asdict
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.threads.graphs import line, research, words
from timetravel.models import Graph
from timetravel.runner.description import _level
from timetravel.threads.diagram import draw
from timetravel.threads.views import tabs

TAKEN = {
    ("__start__", "plan"): 1,
    ("plan", "search"): 2,
    ("plan", "browse"): 2,
    ("search", "rank"): 2,
    ("browse", "read_page"): 2,
    ("rank", "check"): 2,
    ("read_page", "check"): 2,
    ("check", "plan"): 1,
    ("check", "write"): 1,
    ("write", "__end__"): 1,
}


def edges(reply, part):
    return {(edge["source"], edge["target"]): edge[part] for edge in reply["edges"] if edge[part]}


def nodes(reply, part):
    return {node["name"]: node[part] for node in reply["nodes"] if node[part]}


def publish(name, graph):
    level = asdict(_level(graph))
    Graph.objects.create(name=name, target=name, state="ready", info={"levels": {"": level}})


def test_without_graph_code_the_observed_steps_give_exactly_the_edges_taken(reader):
    reader.run(research, {"left": 2})
    reply = reader.get("diagram")
    assert (reply["graph"], edges(reply, "taken"), edges(reply, "guessed")) == (None, TAKEN, {})
    assert len(reply["edges"]) == len(TAKEN)
    assert nodes(reply, "visits").items() >= {"plan": 2, "read_page": 6, "__end__": 1}.items()
    assert "Drawn from the observed steps alone" in words(reader.page("diagram"))


def test_a_registered_graph_adds_the_routes_that_were_not_taken(reader):
    reader.run(research, {"left": 2})
    publish("research", research)
    reply = reader.get("diagram")
    assert (reply["graph"], edges(reply, "taken")) == ("research", TAKEN)
    assert ("check", "give_up") in edges(reply, "conditional")
    shown = words(reader.page("diagram"))
    assert "give_up not reached" in shown and "observed steps alone" not in shown
    assert "give_up (conditional), plan (conditional, taken)" in shown


def test_playback_moves_the_marks_and_not_the_picture(reader):
    reader.run(research, {"left": 2})
    reply = reader.get("diagram", **reader.at(2))
    assert nodes(reply, "current").keys() == {"search", "browse"}
    assert edges(reply, "next").keys() == {("search", "rank"), ("browse", "read_page")}
    assert nodes(reply, "visits") == {"__start__": 1, "plan": 1, "search": 1, "browse": 1}
    assert nodes(reply, "step")["plan"] == reader.at(1)
    first, last = (reader.page("diagram", **reader.at(step)).content for step in (-1, 9))
    places = re.findall(rb'class="box [^>]*(translate[^>]*)', first)
    assert len(places) == 9 and places == re.findall(rb'class="box [^>]*(translate[^>]*)', last)


def test_edges_that_no_write_confirms_are_labelled_inferred(reader):
    reader.app.invoke(research, "t-1", {"left": 1})
    reader.app.execute("DELETE FROM writes")
    reader.sync()
    guessed = edges(reader.get("diagram"), "guessed")
    assert ("browse", "rank") in guessed and ("plan", "search") not in guessed


def test_a_failure_is_marked_in_the_subgraph_and_on_its_caller(reader):
    graph = line(fine={}, outer=line(divide=lambda state: {"left": 1 // state["left"]}))
    with pytest.raises(ZeroDivisionError):
        reader.run(graph, {"left": 0})
    reader.sync()
    reply = reader.get("diagram")
    assert nodes(reply, "failed").keys() == {"outer"}
    inside = nodes(reply, "inside")["outer"]
    assert nodes(reader.get("diagram", **inside), "failed").keys() == {"divide"}
    assert "divide runs next, raised an error" in words(reader.page("diagram", **inside))


def test_a_graph_too_large_to_draw_is_listed(reader, monkeypatch):
    reader.run(research, {"left": 1})
    monkeypatch.setattr(tabs, "MAX_NODES", 3)
    shown = words(reader.page("diagram"))
    assert "too large to draw" in shown and "read_page ran 3 times" in shown


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.sampled_from("abcdefgh")] * 2), unique=True, max_size=16))
def test_any_graph_is_laid_out_within_bounds_with_no_node_on_another(links):
    drawing = draw({name: 60 + 10 * index for index, name in enumerate("abcdefgh")}, links, "h")
    assert list(drawing.paths) == links
    for slot in drawing.slots.values():
        assert slot.width / 2 <= slot.x <= drawing.width - slot.width / 2
    for one, other in combinations(drawing.slots.values(), 2):
        assert one.row != other.row or abs(one.x - other.x) > (one.width + other.width) / 2
