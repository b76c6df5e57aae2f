"""A graph's set-up page, which asks about all its nodes and its context at once, and reloading."""

from dataclasses import dataclass
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission, may_somewhere
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.formats.english import counted
from timetravel.models import Graph
from timetravel.pages import Request, is_local, page, show, status_of
from timetravel.runner.protocol.setup import masked_code

from .reloads import reload_graphs
from .setup import (
    DEFAULT,
    WHO_MAY,
    Answer,
    FieldSetup,
    GraphSetup,
    Kind,
    NodeSetup,
    may_set_up,
    set_up_graph,
)

_NODE_CHOICES = [
    ("safe", "Safe", "It only reads, computes or asks a model. Experiments run it."),
    ("guarded", "Guarded", "It pays, sends or writes. Experiments never run it unasked."),
]
_FIELD_CHOICES = [
    (DEFAULT, "The default is right", "The application never passes another value."),
    ("", "It has to be supplied", "Runs are refused unless a hook or the thread has it."),
]


@dataclass(frozen=True, slots=True)
class SetupQuestion:
    """One node or field on the page. `key` names its radio buttons, if it has any."""

    about: NodeSetup | FieldSetup
    key: str = ""
    choices: tuple[tuple[str, str, str], ...] = ()
    chosen: str | None = None
    code: str = ""


class SetupForm(forms.Form):
    """Each question is sent with the answer that it showed, and only a changed one is saved.

    So a form that was left open cannot undo what a colleague has said since.
    """

    def __init__(self, setup: GraphSetup, data: Any = None) -> None:
        super().__init__(data)
        self.setup = setup
        self.subjects = {f"node:{name}": (Kind.NODE, name) for name in setup.nodes}
        self.subjects |= {f"context:{name}": (Kind.CONTEXT, name) for name in setup.fields}
        for key, (kind, _) in self.subjects.items():
            choices = _NODE_CHOICES if kind == Kind.NODE else _FIELD_CHOICES
            for name in (key, f"seen:{key}"):
                self.fields[name] = forms.ChoiceField(
                    choices=[(value, label) for value, label, _ in choices], required=False
                )

    def answers(self) -> list[Answer]:
        if not self.is_valid():
            raise Invalid("That is not one of the answers on this page. Reload it.")
        given = self.cleaned_data
        return [
            Answer(kind, name, given[key], seen=given[f"seen:{key}"])
            for key, (kind, name) in self.subjects.items()
            if key in self.data and given[key] != given[f"seen:{key}"]
        ]

    def _chosen(self, key: str, answer: str) -> str:
        """What the person chose, unless somebody else's answer came first."""
        current = self.data.get(f"seen:{key}") == answer
        return str(self.data.get(key, answer)) if current else answer

    def node_questions(self) -> list[SetupQuestion]:
        questions = []
        for name, node in self.setup.nodes.items():
            key, choices = f"node:{name}", _NODE_CHOICES
            if node.declared == "builtin" and not node.answer:
                continue
            if node.declared == "guarded":
                key, choices = "", []
            elif node.declared != "unclassified":  # it is safe with no answer
                safe = "safe" if node.answer == "safe" else ""
                choices = [(safe, *choices[0][1:]), choices[1]]
            chosen = self._chosen(key, node.answer)
            code = masked_code(node.code, masks_for(None))
            questions.append(SetupQuestion(node, key, tuple(choices), chosen, code))
        return questions

    def field_questions(self) -> list[SetupQuestion]:
        questions = []
        for name, field in self.setup.fields.items():
            key = f"context:{name}"
            if field.required or field.configured or field.preset:
                questions.append(SetupQuestion(field))
            else:
                chosen = self._chosen(key, field.answer)
                questions.append(SetupQuestion(field, key, tuple(_FIELD_CHOICES), chosen))
        return questions


@page(methods="GET POST")
def setup_page(request: Request, name: str) -> HttpResponse:
    if request.method != "POST":
        return _show(request, SetupForm(GraphSetup(Graph.objects.get(name=name))))
    if not may_set_up(request.actor):
        raise Forbidden(WHO_MAY)
    form = SetupForm(GraphSetup(Graph.objects.get(name=name)), request.POST)
    try:
        saved = set_up_graph(actor=request.actor, graph=name, answers=form.answers())
    except (Conflict, Invalid) as error:
        again = SetupForm(GraphSetup.named(name), request.POST)
        return _show(request, again, status_of(error), error=str(error))
    if saved:
        messages.success(request, f"Saved {counted(saved, 'answer')} about {name}.")
    else:
        messages.info(request, f"The answers about {name} are up to date.")
    return redirect(_way_back(request) or request.path)


def _way_back(request: Request) -> str:
    """The page at which the person was stopped."""
    back = request.GET.get("back", "")
    return back if is_local(back) else ""


def _show(request: Request, form: SetupForm, status: int = 200, **more: Any) -> HttpResponse:
    setup, nodes = form.setup, form.node_questions()
    asked = {question.about.path for question in nodes if isinstance(question.about, NodeSetup)}
    return show(
        request,
        "runs/graphs/setup",
        status,
        section="sources",
        graph=setup.graph,
        setup=setup,
        nodes=nodes,
        fields=form.field_questions(),
        builtin=[name for name in setup.nodes if name not in asked],
        editable=may_set_up(request.actor),
        shows_code=may_somewhere(request.actor, Permission.EXPERIMENT),
        who_may=WHO_MAY,
        back=_way_back(request),
        **more,
    )


@page(methods="POST")
def reload(request: Request) -> HttpResponse:
    reload_graphs(actor=request.actor)
    return redirect(_way_back(request) or "timetravel:sources")
