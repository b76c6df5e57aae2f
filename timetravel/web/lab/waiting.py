"""The form for what an experiment waits on: its questions, or its held calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from timetravel.access.masking import masked, masks_for
from timetravel.audit.actors import Actor
from timetravel.errors import Invalid
from timetravel.executor.graph_setup import GraphSetup, may_set_up
from timetravel.experiments.continuing import answered_since, questions_of
from timetravel.experiments.queries import holds_of
from timetravel.formats.diffing import Change, diff_fields
from timetravel.graphs.forks import Hold, Verdict
from timetravel.graphs.questions import masked_code
from timetravel.models import Run, Source
from timetravel.models.experiments import Experiment
from timetravel.reviews.checking import NO_ANSWER
from timetravel.web.desk.answers import answer_form
from timetravel.web.desk.discards import Discard
from timetravel.web.inputs import parse_json, to_json


@dataclass(frozen=True, slots=True)
class HoldForm:
    hold: Hold
    action: str
    result: str
    original: str  # the recorded result, which is shown apart since it is for other arguments
    data: Mapping[str, Any]

    @property
    def discard(self) -> Discard:
        written = bool(self.result.strip())
        left = [f"the result that you wrote for {self.hold.name}"]
        unsent = written and self.action in ("run", "recorded")
        return Discard(f"discard.{self.hold.key}", left if unsent else [], self.data)

    @property
    def name(self) -> str:
        return f"call.{self.hold.key}"

    @property
    def rows(self) -> int:
        return min(max((self.result or self.original).count("\n") + 1, 3), 14)

    @property
    def differences(self) -> list[Change]:
        sides = [self.hold.recorded, self.hold.arguments]
        if not all(isinstance(side, dict) for side in sides):
            sides = [{"argument": side} for side in sides]
        return diff_fields(*sides) if self.hold.recorded is not None else []

    def verdict(self) -> Verdict:
        self.discard.require("Choose to give it a result")
        if self.action == "run":
            return Verdict("run")
        if self.action == "recorded":
            return Verdict("recorded")
        if self.action != "result":
            raise Invalid(f"Choose what to do about {self.hold.name}.", field=self.name)
        if not self.result.strip():
            nothing = '""' if self.hold.kind == "tool" else "{}"
            raise Invalid(
                f"Type the result of {self.hold.name}, or {nothing} for none.", field=self.name
            )
        if self.hold.kind == "tool":
            return Verdict("result", "" if self.result.strip() == '""' else self.result)
        label = f"The result of {self.hold.name}"
        return Verdict("result", parse_json(self.result, label, self.name))


@dataclass(frozen=True, slots=True)
class NodeForm:
    """The question about an unclassified node. It is asked once, however many calls are held."""

    hold: Hold
    code: str
    chosen: str

    @property
    def name(self) -> str:
        return f"class.{self.hold.key}"


def _as_text(hold: Hold, result: Any, source: Source) -> str:
    """A result as a person would type it: a tool's reply as it is, and a node's as JSON."""
    if (result := masked(result, source)) is None:
        return ""
    return result if hold.kind == "tool" and isinstance(result, str) else to_json(result)


def _refused_results(experiment: Experiment, holds: list[Hold]) -> dict[str, str]:
    """The form's data for the results that the last run was given, if it refused to start."""
    run, data = experiment.run, dict[str, str]()
    given = run.request.get("verdicts", {}) if run and run.status == Run.Status.REFUSED else {}
    for hold in holds:
        if given.get(hold.key, {}).get("action") == "result":
            text = _as_text(hold, given[hold.key]["value"], experiment.thread.source)
            data |= {f"call.{hold.key}": "result", f"result.{hold.key}": text}
    return data


class WaitingForm:
    """Somebody who may not classify a node settles each of its calls, as if it were guarded."""

    def __init__(self, experiment: Experiment, data: Mapping[str, Any], actor: Actor) -> None:
        source, holds = experiment.thread.source, holds_of(experiment)
        self.answered = answered_since(experiment, holds)
        calls = data or _refused_results(experiment, holds)
        unclassified = [hold for hold in holds if hold.reason == "unclassified"]
        to_ask = {hold.name: hold for hold in unclassified if may_set_up(actor)}
        known = GraphSetup.named(experiment.graph).nodes if to_ask else {}
        self.nodes = [
            NodeForm(
                hold,
                masked_code(known[path].code, masks_for(None)) if path in known else "",
                data.get(f"class.{hold.key}", ""),
            )
            for path, hold in to_ask.items()
            # An answer from a page that is out of date is passed on, to be refused if it differs.
            if path not in self.answered or f"class.{hold.key}" in data
        ]
        self.holds = [
            HoldForm(
                hold,
                calls.get(f"call.{hold.key}", ""),
                calls.get(f"result.{hold.key}", "").replace("\r\n", "\n"),
                _as_text(hold, hold.result, source),
                data,
            )
            for hold in holds
            if hold not in unclassified or hold.name not in (*to_ask, *self.answered)
        ]
        self.questions = [
            (
                key,
                asked,
                answer_form(
                    asked.interrupt,
                    data,
                    source=source,
                    prefix=f"{key}.",
                    node=asked.task.name or "",
                ),
            )
            for key, asked in questions_of(experiment).items()
        ]

    def verdicts(self) -> dict[str, Verdict]:
        return {form.hold.key: form.verdict() for form in self.holds}

    def classes(self) -> dict[str, str]:
        for form in self.nodes:
            if form.chosen not in ("safe", "guarded"):
                raise Invalid(f"Say whether {form.hold.name} is safe or guarded.", field=form.name)
        return {form.hold.key: form.chosen for form in self.nodes}

    def answers(self) -> dict[str, Any]:
        """Of several questions, those left alone are asked again."""
        given = {key: form.answer() for key, _, form in self.questions if form.touched}
        return {key: answer for key, answer in given.items() if answer is not NO_ANSWER}
