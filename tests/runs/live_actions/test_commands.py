"""`fork` and `replay` with no server."""

import pytest
from django.core.management import CommandError

from tests.runs.live_actions.test_served import command
from timetravel.conf import ExperimentsConfig
from timetravel.management.commands import replay as experiments
from timetravel.models import Graph
from timetravel.models.experiments import Experiment

pytestmark = pytest.mark.slow


def test_with_graphs_a_fork_runs_in_the_command_and_leaves_the_servers_graphs_alone(
    live, configure
):
    configure(experiments=ExperimentsConfig(safe_nodes=["pack"]))
    live.start("typed", {"quantity": 3})
    rows, graphs = live.app.rows(), list(Graph.objects.values())
    code = "--graph", "newer=tests.runs.live_actions.graphs:typed"
    printed = command("fork", "t-1", "before:pack", "--update", 'log=["\\u001b[2J"]', *code)
    assert printed.splitlines()[1:] == ["ran: pack", '+ log.1: "\\u001b[2J"']
    assert (live.app.rows(), list(Graph.objects.values())) == (rows, graphs)


def test_with_no_server_and_no_graphs_it_says_so_and_leaves_nothing_queued(live, monkeypatch):
    live.start("typed", {"quantity": 3})
    monkeypatch.setattr(experiments, "SERVER_WAIT", 0)
    with pytest.raises(CommandError, match=r"No server took the experiment.*--graphs"):
        command("replay", "t-1", "1")
    assert not Experiment.objects.exists()
