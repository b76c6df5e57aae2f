"""The page that sets branches side by side."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from django.http import Http404, HttpResponse
from django.urls import reverse

from timetravel.archive.queries import thread_for
from timetravel.errors import Invalid
from timetravel.experiments.branches import Branch, Family
from timetravel.experiments.comparing import Comparison, choose_branches
from timetravel.experiments.queries import experiment_of, experiments_for, experiments_stamp
from timetravel.formats.rows import Key
from timetravel.models.experiments import Experiment
from timetravel.web.addresses import step_url
from timetravel.web.pages import Request, page, show
from timetravel.web.timeline import title_in

# With more branches than this, one stands for all those that ended alike.
MAX_COLUMNS = 3
MAX_VISITS = 60
MAX_MESSAGES = 20
MAX_TIPS = 20


def compare_url(experiments: Sequence[Experiment]) -> str:
    return f"{reverse('timetravel:compare')}?{urlencode([('e', e.pk) for e in experiments])}"


def key_in(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise Http404
    return int(text)


@page()
def compare_page(request: Request) -> HttpResponse:
    query, allowed = request.GET, experiments_for(request.actor)
    keys = list(dict.fromkeys(map(key_in, query.getlist("e"))))
    if keys:
        if (first := allowed.filter(pk__in=keys[:100]).first()) is None:
            raise Http404
        thread = first.real_thread
    elif "thread" in query:
        thread = thread_for(request.actor, key_in(query["thread"]))
        thread = own.real_thread if (own := experiment_of(thread)) else thread
    else:
        raise Invalid("Select the experiments to compare first.")
    # Before they are read, or one that ended in between would show as running for ever.
    stamp = experiments_stamp(thread)
    if request.headers.get("Timetravel-Seen") == stamp:
        return HttpResponse(status=204)
    found = allowed.in_bulk(keys[:100])
    experiments = [found[key] for key in keys if key in found]
    if not keys and "picked" not in query:
        experiments = list(allowed.filter(root=thread)[:MAX_COLUMNS])[::-1]
    branches = choose_branches(thread, query.getlist("b"), experiments, "picked" not in query)
    family, ends = Family(thread), [b.tip for b in branches if b.tip and not b.experiment]
    offered = dict.fromkeys([*ends, *family.tips[:MAX_TIPS]])
    return show(
        request,
        "lab/compare",
        section="experiments",
        thread=thread,
        stamp=stamp,
        active=any(experiment.active for experiment in experiments),
        deleted=len(keys) - len(found),
        own_branches=[(family.branch(key.checkpoint_id), key in ends) for key in offered],
        others=[(e, e in experiments) for e in allowed.filter(root=thread)[:100]],
        **side_by_side(branches),
    )


def _url(branch: Branch, key: Key | None, tab: str = "") -> str:
    return branch.thread.get_absolute_url() + (step_url(key, tab) if key else "")


def side_by_side(branches: Sequence[Branch]) -> dict[str, Any]:
    """What `lab/_comparison.html` needs."""
    comparison = Comparison(branches)
    every, parting = comparison.columns, comparison.parting
    firsts = {column.outcome: at for at, column in reversed(list(enumerate(every)))}
    shown = sorted(firsts.values()) if len(every) > MAX_COLUMNS else list(range(len(every)))
    columns = [
        {
            "column": (column := every[at]),
            "alike": (len(shown) < len(every))
            * (sum(c.outcome == column.outcome for c in every) - 1),
            "visits": [(v, _url(column.branch, v.step.key)) for v in column.visits[:MAX_VISITS]],
            "more_visits": len(column.visits[MAX_VISITS:]),
            "talk_url": _url(column.branch, column.branch.tip, "conversation"),
        }
        for at in shown
    ]
    return {
        "comparison": comparison,
        "summary": [(column, _url(column.branch, column.branch.tip)) for column in every],
        "columns": columns,
        "parting_title": parting and title_in(every[0].branch.thread, parting),
        "parting_url": parting and _url(every[0].branch, parting.key),
        "fields": [
            (name, [cells[at] for at in shown]) for name, cells in comparison.fields.items()
        ],
        "talks": [
            (
                talk,
                [
                    (talk.tails[at][-MAX_MESSAGES:], len(talk.tails[at][:-MAX_MESSAGES]), column)
                    for at, column in zip(shown, columns, strict=True)
                ],
            )
            for talk in comparison.talks
        ],
    }
