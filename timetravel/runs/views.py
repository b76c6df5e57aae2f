"""The page that follows a live run to its outcome, and a graph's set-up page."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from timetravel.accounts.permissions import Permission, may, may_somewhere, visible
from timetravel.archive.history import ArchivedHistory
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.formats.channels import START
from timetravel.formats.diffs import diff_fields
from timetravel.formats.english import counted, tally
from timetravel.formats.review_shapes import read_calls
from timetravel.formats.rows import Key
from timetravel.formats.story import node_words
from timetravel.models import Decision, Graph, Operation, Review, Run
from timetravel.pages import Request, is_local, page, show, status_of, step_url
from timetravel.reviews.filters import ReviewList
from timetravel.reviews.forms.answers import describe_tool_decisions
from timetravel.reviews.forms.decision import typed_like
from timetravel.reviews.queries import reviews_for
from timetravel.reviews.receipts import receipt_of

from .finish import cancel_run, permission_for, require_say
from .forms import SettleForm, SetupForm
from .graphs.reloads import reload_graphs
from .graphs.setup import WHO_MAY, GraphSetup, NodeSetup, may_set_up, set_up_graph
from .live_actions.definitions import DEFINITIONS
from .live_actions.jobs import written_by
from .unfinished import last_decision

# By how the question reached the person, in words that lead up to "this state".
_SHOWN = {
    "deadline": "To nobody: the deadline passed at",
    "api": "Decided through the API, at",
    "bulk": "In a list for a bulk decision, at",
    "together": "With the thread's other questions, at",
}


def _live(request: Request, key: int) -> Run:
    runs = visible(request.actor, Run.objects.filter(live=True), "thread__source")
    return runs.select_related("thread__source", "review", "decision", "operation").get(pk=key)


@page()
def run_page(request: Request, key: int) -> HttpResponse:
    return _show(request, _live(request, key), SettleForm())


def _cancel(request: Request, key: int) -> HttpResponse:
    run = _live(request, key)
    cancel_run(actor=request.actor, run=run)
    return redirect(run if run.decision else run.operation)


def _settle(request: Request, key: int) -> HttpResponse:
    run, form = _live(request, key), SettleForm(request.POST)
    require_say(request.actor, run)
    if form.settle(request.actor, run):
        return redirect(run if run.decision else run.operation)
    return _show(request, _live(request, key), form)


# A run that belongs to a review is its reviewers' to end, and any other is the operators'.
cancel_as_reviewer = page(Permission.DECIDE, methods="POST")(_cancel)
settle_as_reviewer = page(Permission.DECIDE, methods="POST")(_settle)
cancel_as_operator = page(Permission.OPERATE, methods="POST")(_cancel)
settle_as_operator = page(Permission.OPERATE, methods="POST")(_settle)


def _show(request: Request, run: Run, form: SettleForm) -> HttpResponse:
    view = ReviewList.named_in(request.GET)
    if run.decision:
        context = _decision_context(request, run, run.decision, view)
    else:
        context = _action_context(run, run.operation)
    others = run.thread.runs.filter(live=True, status__in=Run.LOCKING).exclude(pk=run.pk)
    route = "timetravel:run" if run.review else "timetravel:operation"
    return show(
        request,
        "runs/decision" if run.decision else "runs/live_actions/run",
        form.status,
        view=view,
        run=run,
        thread=run.thread,
        headline=_headline(run),
        earlier_run=others.first() if run.status == Run.Status.QUEUED else None,
        may_end=may(request.actor, permission_for(run), run.thread.source),
        cancel_url=reverse(f"{route}-cancel", args=[run.pk]),
        settle_url=reverse(f"{route}-settle", args=[run.pk]),
        settle_form=form,
        **context,
    )


def _headline(run: Run) -> str:
    """Where the run stands. For one that succeeded, the page says what it did."""
    if run.active:
        return f"{_under_way(run)}…"
    if run.status == Run.Status.UNKNOWN:
        return "Nobody knows yet whether this took effect"
    if run.was_settled:
        finding = "took effect" if run.result["took_effect"] else "had no effect"
        return f"{run.result['settled_by']} found that it {finding}"
    if run.status == Run.Status.REFUSED:
        return f"It was refused, and nothing {'ran' if run.decision else 'was written'}"
    if run.status == Run.Status.SUCCEEDED:
        return ""
    return "The run failed" if run.status == Run.Status.FAILED else "The run was stopped"


def _under_way(run: Run) -> str:
    handed_over = run.kind == Run.Kind.HANDOVER
    if run.status == Run.Status.QUEUED:
        if run.suspended:
            return "It stopped between two steps for a restart, and goes on once a worker is back"
        if handed_over:
            return "Waiting for the application to take this decision"
        return "Waiting for a free worker"
    if run.cancel_requested:
        return "Asking the server to stop it" if run.on_server else "Stopping at the next step"
    if handed_over:
        return "The application is carrying it out"
    if run.started_at:
        return "Running on its server" if run.on_server else "Running in LangGraph"
    return "Checking that the thread is as you saw it"


def _decision_context(
    request: Request, run: Run, decision: Decision, view: ReviewList
) -> dict[str, Any]:
    review = decision.review
    receipt = receipt_of(decision, ArchivedHistory(run.thread))
    edits = {name: pair["after"] for name, pair in receipt.edits.items()}
    before = {name: pair["before"] for name, pair in receipt.edits.items() if "before" in pair}
    waiting = reviews_for(request.actor).work().exclude(pk=review.pk)
    asks_again = waiting.filter(thread=run.thread).first()
    state = step_url(Key(review.ns, decision.checkpoint_id), "state")
    context = {
        "section": "reviews",
        "decision": decision,
        "review": review,
        "receipt": receipt,
        "edits": diff_fields(before, typed_like(before, edits)),
        "tool_decisions": describe_tool_decisions(read_calls(review.interrupt), decision.answer),
        "shown_how": _SHOWN.get(decision.shown.get("via", ""), "With"),
        "state_url": run.thread.get_absolute_url() + state,
        "asks_again": asks_again,
        "next_review": view.after(request.actor, review),
    }
    if not receipt.only_took_the_answer:
        context |= {"nodes": receipt.ran, "changes": receipt.changes}
    if decision.action == Decision.Action.SAVE:
        done = "The edits are saved, and the run is still paused"
    elif decision.action == Decision.Action.REJECT and receipt.tried_before:
        done = f"The run was ended, after an earlier attempt had started {node_words(review.node)}"
    elif decision.action == Decision.Action.REJECT and review.kind == Review.Kind.INTERRUPT:
        done = "The run was ended without an answer. Calls that had finished are not undone"
    elif decision.action == Decision.Action.REJECT:
        done = f"The run was ended without running {node_words(review.node)}"
    else:
        done = "The run resumed" + _and_then(run, ", and has paused again" if asks_again else "")
    return context | {"done": done}


def _action_context(run: Run, operation: Operation) -> dict[str, Any]:
    review = run.thread.reviews.filter(status__in=Review.WAITING).order_by("pk").first()
    went_on = "The run went on" + _and_then(run, ", and has paused for a review" if review else "")
    recovered = last_decision(run.review) if run.review else None
    return _effect(operation) | {
        "section": "threads",
        "operation": operation,
        "done": DEFINITIONS[Operation.Action(operation.action)].headline or went_on,
        "results": list(operation.results.values()),
        "receipt_url": recovered.run.get_absolute_url() if recovered else "",
        "review": review,
        "step_url": run.thread.get_absolute_url() + step_url(operation.key),
    }


def _and_then(run: Run, paused: str) -> str:
    return paused or (" and finished" if run.thread.status == "done" else "")


def _effect(operation: Operation) -> dict[str, Any]:
    """How the state that the run left differs from the one that it found."""
    run, thread = operation.run, operation.thread
    if run.active or not run.started_at or not (written := written_by(run, thread)):
        return {}
    history, end = ArchivedHistory(thread), written[-1][0]
    start = operation.key if end.ns else Key("", run.request["head"])
    nodes = _ran(operation, [summary for _, summary in written])
    if start.ns != end.ns or history.stored(start) is None:
        return {"nodes": nodes}
    before, after = history.state(start), history.state(end)
    readable = not (before.problem or after.problem)
    return {"nodes": nodes, "changes": readable and diff_fields(before.values, after.values)}


def _ran(operation: Operation, summaries: list[dict[str, Any]]) -> list[str]:
    """The nodes of each step, without the siblings that had finished before the first."""
    steps = [[node for node in found.get("nodes", ()) if node != START] for found in summaries]
    if operation.action in Operation.RUNS_NODES:
        steps[0] = [node for node in operation.nodes if node in steps[0]] or steps[0]
    return [tally(step) for step in steps if step]


@page(methods="GET POST")
def setup_page(request: Request, name: str) -> HttpResponse:
    if request.method != "POST":
        return _show_setup(request, SetupForm(GraphSetup(Graph.objects.get(name=name))))
    if not may_set_up(request.actor):
        raise Forbidden(WHO_MAY)
    form = SetupForm(GraphSetup(Graph.objects.get(name=name)), request.POST)
    try:
        saved = set_up_graph(actor=request.actor, graph=name, answers=form.answers())
    except (Conflict, Invalid) as error:
        again = SetupForm(GraphSetup.named(name), request.POST)
        return _show_setup(request, again, status_of(error), error=str(error))
    if saved:
        messages.success(request, f"Saved {counted(saved, 'answer')} about {name}.")
    else:
        messages.info(request, f"The answers about {name} are up to date.")
    return redirect(_way_back(request) or request.path)


def _way_back(request: Request) -> str:
    """The page at which the person was stopped."""
    back = request.GET.get("back", "")
    return back if is_local(back) else ""


def _show_setup(request: Request, form: SetupForm, status: int = 200, **more: Any) -> HttpResponse:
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
