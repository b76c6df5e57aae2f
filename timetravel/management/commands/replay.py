"""`timetravel replay`: run a checkpoint again in an experiment, and print the difference."""

import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from django.core.management.base import CommandParser
from django.db import transaction
from django.urls import reverse
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.masking import masked_text
from timetravel.audit.events import SHELL
from timetravel.errors import Invalid, TimetravelError
from timetravel.experiments.actions import delete_experiment, start_experiment
from timetravel.experiments.options import FORK_OPTIONS, ForkOption, ValueType
from timetravel.experiments.queries import blocked_calls_of
from timetravel.formats.json_input import exact_float
from timetravel.management import arguments, base
from timetravel.management.base import shown
from timetravel.models import Experiment, Graph, Run
from timetravel.runner.protocol.forks import Fork
from timetravel.runner.protocol.jobs import GraphInfo, GraphSpec
from timetravel.runs import queue
from timetravel.runs.graphs import registry
from timetravel.runs.graphs.setup import lines_for_context, lines_for_nodes
from timetravel.runs.kinds import perform
from timetravel.runs.process import GraphFailed, RunnerProcess

# An idle server looks at the queue four times a second.
SERVER_WAIT = 10.0
_STARTED = "Running. Effects of safe nodes and tools are real."


class Command(base.Command):
    help = (
        "Run today's code from a checkpoint, in an experiment, and print how its result differs "
        "from the live head. With graphs it runs here; without, on the running server."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        arguments.add_thread_arguments(parser)
        parser.add_argument("checkpoint", metavar="CHECKPOINT", help=arguments.CHECKPOINT_HELP)
        parser.add_argument("--name", help="the experiment's name")
        parser.add_argument("--reason", default="", help="for the audit trail")
        add_fork_arguments(parser, in_replay=True)
        parser.add_argument("--timeout", type=float, metavar="SECONDS")
        parser.add_argument("--step-limit", type=int, metavar="N")
        base.add_graph_arguments(parser)

    def check_input(self, options: dict[str, Any]) -> None:
        _read_fork(options)
        base.named_graphs(options)

    def run(self, **options: Any) -> None:
        thread = arguments.find_thread(options["thread_id"], options["source"])
        fork = _read_fork(options)
        key = arguments.find_checkpoint(thread, options["checkpoint"])
        kind = "replay" if all(FORK_OPTIONS[name].in_replay for name in fork.dump()) else "fork"
        asked = {name: options[name] for name in ("reason", "timeout", "step_limit")}
        asked |= {"thread": thread, "fork": fork, "name": options["name"] or kind, **key._asdict()}
        specs = base.named_graphs(options)
        experiment = self._run_here(specs, asked) if specs else self._run_on_server(asked)
        self._report(experiment, options["json"])

    def _run_here(self, specs: list[GraphSpec], asked: dict[str, Any]) -> Experiment:
        """Run an experiment with these graphs. It is taken when queued, so no server gets it."""
        with closing(RunnerProcess(storeless=True)) as host:
            loaded = [(spec, _describe(host, spec)) for spec in specs]
            with transaction.atomic(), _published(loaded):
                experiment = start_experiment(actor=SHELL, **asked)
                taken = Run.objects.filter(pk=experiment.run_id or 0)
                taken.update(status=Run.Status.RUNNING, lease=uuid.uuid4().hex)
                queue.renew(run := taken.get())
            self.note(_STARTED)
            spec = next(spec for spec in specs if spec.name == run.graph)
            perform(run, spec, host, threading.Event())
        return Experiment.objects.get(pk=experiment.pk)

    def _run_on_server(self, asked: dict[str, Any]) -> Experiment:
        """Queue an experiment and wait for it. If no server takes it, it is deleted."""
        if not Graph.objects.exclude(state=Graph.State.ABSENT).exists():
            raise Invalid("No graph is known. Add --graphs langgraph.json, or --graph module:attr.")
        key = start_experiment(actor=SHELL, **asked).pk
        self.note(_STARTED)
        busy = Run.objects.filter(kind__in=Run.EXPERIMENT_KINDS, status=Run.Status.RUNNING)
        heard = time.monotonic()
        while (experiment := Experiment.objects.filter(pk=key).first()) and experiment.active:
            if busy.filter(lease_until__gt=timezone.now()).exists():
                heard = time.monotonic()
            elif time.monotonic() - heard > SERVER_WAIT:
                delete_experiment(actor=SHELL, experiment=experiment)
                raise Invalid(
                    "No server took the experiment. Start timetravel serve, or add --graphs "
                    "langgraph.json to run it here."
                )
            time.sleep(0.1)
        if experiment is None:
            raise Invalid("The experiment was deleted while it ran.")
        return experiment

    def _report(self, experiment: Experiment, as_json: bool) -> None:
        run, thread, origin = experiment.run, experiment.thread, experiment.origin
        assert run is not None
        changes, path = [], run.result.get("path", [])
        if thread.head and origin.head:
            changes = arguments.changes_between((origin, origin.head), (thread, thread.head))
        error = masked_text(run.error, origin.source)
        if as_json:
            found = {"experiment": experiment.pk, "name": experiment.name, "run": run.pk}
            found |= {"thread_id": thread.thread_id, "status": experiment.status}
            found |= {"error": error or None, "path": path, "next": thread.next}
            found["held"] = [
                {"id": call.key, "kind": call.kind, "name": call.name, "reason": call.reason}
                for call in blocked_calls_of(experiment)
            ]
            self.stdout.write(json.dumps(found | arguments.changes_as_json(changes)))
        else:
            lines = [f"{experiment.name}  {experiment.status}  ({thread.thread_id})"]
            lines += [f"ran: {', '.join(path) or 'nothing'}"]
            lines += [f"next: {', '.join(thread.next)}"] if thread.next else []
            self.say(*lines, *arguments.change_lines(changes))
        self._advise(experiment, run)
        if run.status != Run.Status.SUCCEEDED:
            ended = experiment.status_label.lower()
            raise TimetravelError(shown(f"The experiment {ended}: {error}"))
        if experiment.resumable:
            self.note(f"{experiment.status_label}. Go on at /experiments/{experiment.pk}/.")

    def _advise(self, experiment: Experiment, run: Run) -> None:
        """Say how to set the graph up, if that is what stopped the experiment."""
        graph, blocked = experiment.graph, blocked_calls_of(experiment)
        nodes = list(dict.fromkeys(call.name for call in blocked if call.reason == "unclassified"))
        if nodes:
            said = f"{', '.join(nodes)} did not run: nobody has said whether it is safe or guarded."
            lines = lines_for_nodes(run.result["unclassified"])
        elif unsure := run.result.get("unsure"):
            said, lines = "The context needs an answer.", lines_for_context(graph, unsure)
        else:
            return
        how = "Add these lines to timetravel.toml, or merge them into it:"
        if Graph.objects.filter(name=graph).exists():
            page = conf.base_url().rstrip("/") + reverse("timetravel:graph-setup", args=[graph])
            how = f"Answer once at {page}, or in timetravel.toml:"
        self.note("\n".join(map(shown, [f"{said} {how}", "", *lines, ""])))


def _describe(host: RunnerProcess, spec: GraphSpec) -> GraphInfo:
    try:
        return registry.describe(host, spec)
    except GraphFailed as error:
        raise Invalid(f"The graph {spec.name!r} did not load: {error}") from None


@contextmanager
def _published(loaded: list[tuple[GraphSpec, GraphInfo]]) -> Iterator[None]:
    """Register these graphs for a block, inside a transaction so that no server sees them."""
    before = list(Graph.objects.all())
    registry.announce([spec for spec, _ in loaded])
    for spec, info in loaded:
        registry.publish(spec, info)
    yield
    Graph.objects.exclude(pk__in=[graph.pk for graph in before]).delete()
    for graph in before:
        graph.save()


def add_fork_arguments(parser: CommandParser, *, in_replay: bool) -> None:
    """Add the flags of the fork options that a replay has, or those of the others."""
    for option in FORK_OPTIONS.values():
        if not option.flag or option.in_replay != in_replay:
            continue
        how: dict[str, Any] = {"metavar": option.metavar, "action": "append"}
        if option.takes is ValueType.SWITCH:
            how = {"action": "store_true"}
        elif option.takes in (ValueType.NAME, ValueType.JSON):
            how["action"] = "store"
        parser.add_argument(option.flag, dest=option.name, help=option.flag_help, **how)


def _read_fork(options: dict[str, Any]) -> Fork:
    given = (o for o in FORK_OPTIONS.values() if o.flag and options.get(o.name) is not None)
    return Fork(**{option.name: _read_option(option, options[option.name]) for option in given})


def _read_option(option: ForkOption, given: Any) -> Any:
    if option.takes is ValueType.JSON:
        return _json_or_text(option.flag, given)
    if option.takes not in (ValueType.VALUES_BY_NAME, ValueType.TEXTS_BY_NAME):
        return given
    values, is_text = {}, option.takes is ValueType.TEXTS_BY_NAME
    for pair in given:
        name, equals, text = pair.partition("=")
        if not (name and equals) or name in values:
            raise Invalid(f"{option.flag} takes NAME=VALUE, once for each name, not {pair[:80]!r}.")
        values[name] = text if is_text else _json_or_text(f"{option.flag} {name}", text)
    return values


def _json_or_text(label: str, text: str) -> Any:
    """A value as typed. What starts like JSON must be, or a slip in a list would become text."""
    try:
        return json.loads(text, parse_float=exact_float)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise Invalid(f"{label} is not valid JSON: {error}.") from None
        return text
