"""A fork passes the breakpoint at which the original stood, and no other."""

import pytest

from tests.experiments import stops
from tests.experiments.support import values
from tests.support.apps import REPOSITORY
from timetravel.models import Thread
from timetravel.runner.protocol.specs import spec_from_target


def record(experiments, name):
    experiments.load(spec_from_target(f"stops_{name}=tests.experiments.stops:{name}", REPOSITORY))
    experiments.app.invoke(getattr(stops, name), "t-1", {"ran": []})
    if name == "everywhere":
        experiments.app.invoke(stops.everywhere, "t-1", None)
    experiments.sync()
    Thread.objects.update(graph=f"stops_{name}")


@pytest.mark.parametrize(
    ("graph", "route"),
    [
        *((graph, {"as_node": "check"}) for graph in ("ahead", "behind", "everywhere", "nested")),
        ("ahead", {"goto": ["pay"]}),
    ],
)
def test_another_route_stops_at_the_breakpoint_that_it_leads_to(experiments, graph, route):
    record(experiments, graph)
    fork = experiments.fork("check", **route)
    assert (fork.ending, "pay" in fork.run.result.get("path", [])) == ("breakpoint", False)
    assert values(experiments.go_on(fork))["ran"] == ["draft", "pay"]


@pytest.mark.parametrize("graph", ["ahead", "behind"])
@pytest.mark.parametrize("route", [{}, {"as_node": "draft"}, {"goto": ["check"]}])
def test_the_breakpoint_at_the_chosen_step_is_passed(experiments, graph, route):
    record(experiments, graph)
    fork = experiments.fork("check", **route)
    assert (fork.ending, values(fork)["ran"]) == ("breakpoint", ["draft", "check"])


def test_new_input_stops_at_the_first_breakpoint(experiments):
    record(experiments, "everywhere")
    fork = experiments.fork("check", input={"ran": ["again"]})
    assert (fork.ending, values(fork)["ran"]) == ("breakpoint", ["draft", "again"])
