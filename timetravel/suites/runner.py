"""Running cases one after another in a child process, which loads the code as it is now."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from timetravel import conf
from timetravel.errors import Invalid
from timetravel.executor.processes import Child, ChildDied
from timetravel.graphs.jobs import GraphInfo, GraphSpec, ThreadJob, Unbuilt
from timetravel.graphs.questions import configured_defaults, lines_for_context, lines_for_nodes

from .definitions import Definition
from .jobs import job_of
from .judging import Observation, Report, judge
from .tracing import Trace

_TICK = 0.1


class Stopped(Exception):
    """The run was cancelled, or its server is shutting down."""


class _Broke(Exception):
    """Its arguments are one line, and perhaps a traceback."""


class Runner:
    """`named` are the graphs that the cases name. `wanted` is asked often whether to go on."""

    def __init__(
        self,
        specs: Sequence[GraphSpec],
        named: Collection[str],
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._specs = {spec.name: spec for spec in specs}
        if len(specs) == len(set(named)) == 1:  # `--graph app.py:graph` needs no name
            self._specs = dict.fromkeys(named, specs[0])
        self._wanted = wanted
        self._child: Child | None = None
        self._infos: dict[str, GraphInfo | str] = {}
        self._code: dict[str, Any] = {}
        # What kept cases from running, by graph: nodes' code by path, and fields of the context.
        self.unclassified: dict[str, dict[str, str]] = {}
        self._unsure: dict[str, list[str]] = {}

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None

    def describe(self, graph: str, sample: Callable[[], ThreadJob] | None = None) -> GraphInfo:
        """Raises `Invalid` if the graph does not import, which is tried only once.

        `sample` gives a thread, for a factory that needs the config of one.
        """
        if graph not in self._specs:
            raise Invalid(
                f"The graph {graph!r} is not among those given ({', '.join(self._specs)}). "
                f"Name it with --graphs, or with --graph {graph}=module:attr."
            )
        if graph not in self._infos:
            try:
                found = self._ask(0, "describe", self._specs[graph])
                if isinstance(found, Unbuilt) and sample:
                    found = self._ask(0, "describe", self._specs[graph], sample())
            except _Broke as error:
                found = f"The graph {graph} did not load: {error.args[0]}"
            if isinstance(found, Unbuilt):  # another case's config may suit it
                raise Invalid(f"The factory of the graph {graph} raised {found.error}")
            self._infos[graph] = found
        if isinstance(info := self._infos[graph], str):
            raise Invalid(info)
        return info

    def run(self, case: dict[str, Any], allowed: list[str] | None = None) -> Report:
        """Give `allowed`, the further classes that it may name, for a case from a file."""
        definition, config = Definition.read(case), conf.current().experiments
        try:
            self._code = self.describe(case["graph"], lambda: job_of(case).as_origin()).code
        except Invalid as error:
            return Report(problem=str(error))
        spec = self._specs[case["graph"]]
        case = case | {
            "safe_nodes": [*case["safe_nodes"], *config.safe_nodes],
            "context_defaults": [*case["context_defaults"], *configured_defaults(spec.name)],
            "guarded_nodes": [*case["guarded_nodes"], *config.guarded_nodes],
            "safe_tools": [*case["safe_tools"], *config.safe_tools],
        }
        began = time.monotonic()
        try:
            seen = self._ask(definition.timeout, "case", spec, case, allowed)
        except _Broke as error:
            details = "".join(error.args[1:])
            seen = Observation(problem=error.args[0], traceback=details, code=self._code)
        if seen.left_running:
            self.close()
        self.unclassified.setdefault(case["graph"], {}).update(seen.unclassified)
        if seen.unsure_context:
            self._unsure.setdefault(spec.name, []).extend(seen.unsure_context)
        report = judge(definition, Trace(**case["baseline"]), seen, time.monotonic() - began)
        report.needs_setup = seen.needs_setup
        return report

    def lines_to_add(self) -> list[str]:
        """The settings for want of which cases could not run."""
        paths = [path for nodes in self.unclassified.values() for path in nodes]
        lines = lines_for_nodes(paths) if paths else []
        for graph, fields in self._unsure.items():
            lines += lines_for_context(graph, fields)
        return lines

    def _ask(self, timeout: float, *job: Any) -> Any:
        """The timeout counts from the moment that the first node is about to run."""
        if self._child is None or not self._child.alive:
            self.close()
            self._child = Child("timetravel.suites.child")
        child, loading = self._child, conf.current().load_timeout
        deadline, late = time.monotonic() + loading, f"It was not ready within {loading:g} seconds."
        try:
            child.send(*job)
            while self._wanted():
                verb, *content = child.receive(_TICK) or ("",)
                if verb == "done":
                    return content[0]
                if verb == "raised":
                    raise _Broke(*content)
                if verb == "start":
                    deadline = time.monotonic() + timeout
                    late = f"It took more than {timeout:g} seconds, and was killed."
                    child.send("go")
                elif time.monotonic() > deadline:
                    self.close()
                    raise _Broke(late)
        except ChildDied as error:
            raise _Broke(str(error)) from None
        self.close()
        raise Stopped
