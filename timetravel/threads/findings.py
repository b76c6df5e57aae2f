"""What looks wrong in a thread. Each finding is a lead, and points at the step to look at.

A new kind is a function here, and a line in `findings_of`.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

from django.db.models import Count, Exists, OuterRef, Q, QuerySet

from timetravel.accounts.masking import masked, masked_field, masked_text, masks_for
from timetravel.archive import sql
from timetravel.archive.derived import has_grown
from timetravel.archive.graph_match import Catalog, level_of
from timetravel.archive.history import ArchivedHistory, Step, Steps
from timetravel.archive.queries import listed_threads
from timetravel.archive.related_tables import Belongings
from timetravel.audit.events import Actor
from timetravel.formats import channels, story
from timetravel.formats.decoder import decode
from timetravel.formats.english import counted, duration, size, tally
from timetravel.formats.messages import as_message, is_conversation
from timetravel.formats.rows import Key
from timetravel.formats.texts import error_signature
from timetravel.formats.values import one_line
from timetravel.models import LogLine, Run, Tag, Thread

from .logs.links import lines_of, link_lines
from .story import own_nodes, stories_of

_REPEATS = 3
_LONGEST_CYCLE = 6
_MAX_CANDIDATES = 20
_MAX_EACH = 3
_LINES_READ = 200
_SLOW_SECONDS, _SLOW_FACTOR = 5, 10
_FAILED_STEPS_READ = 100
_TAGS = sql.Table(Tag)
USER_KEY = r"(langgraph_auth_)?(user|customer)[_-]?(id)?"


@dataclass(frozen=True, slots=True)
class Finding:
    """One lead. `error` is the digest by which the `others` with the same error are listed."""

    kind: str
    title: str
    detail: str
    key: Key | None
    serious: bool = False
    error: int | None = None
    others: int = 0


def findings_of(
    history: ArchivedHistory,
    steps: Steps,
    catalog: Catalog,
    actor: Actor | None = None,
    lines: QuerySet[LogLine] | None = None,
    has: Belongings | None = None,
) -> list[Finding]:
    """A thread's findings, masked, the serious ones first. It reads a bounded number of steps.

    `lines` are the thread's log lines and `has` its belongings, if the caller has them already.
    """
    has_runs = has is None or Run in has
    found = [
        *(_repeated_steps(history) if has_runs else ()),
        *(_unrecorded_effects(history) if has_runs else ()),
        *_errors(history, steps, actor),
        *_tool_errors(history, steps, actor),
        *_clashes(history, steps, catalog),
        *_users(history),
        *_log_lines(history, steps, lines_of(history.thread) if lines is None else lines),
        *_loops(history, steps),
        *_unanswered_calls(history),
        *_dropped_input(steps),
        *_stall(history),
        *_slow_steps(history, steps, catalog),
        *_growth(steps),
    ]
    return sorted(found, key=lambda finding: not finding.serious)


def _name(step: Step) -> str:
    return tally(set(step.summary.get("nodes", ())) - {channels.START}) or "The input"


def _repeated_steps(history: ArchivedHistory) -> Iterator[Finding]:
    for run in history.thread.runs.filter(live=True).select_related("review"):
        if warning := run.result.get("ran_twice"):
            key = run.review.key if run.review else history.thread.head
            yield Finding("ran_twice", "A step was run by two parties", warning, key, True)


def _unrecorded_effects(history: ArchivedHistory) -> Iterator[Finding]:
    heads = history.standing.heads
    here = Q(review__checkpoint_id__in=[key.checkpoint_id for key in heads])
    at_head = history.thread.runs.filter(here | Q(review__status="stuck"), live=True)
    for run in at_head.select_related("review"):
        if run.review and run.result.get("took_effect"):
            names = ", ".join(left["name"] for left in run.request.get("unfinished", ()))
            title = f"{names or run.review.node} took effect, but the store does not know"
            detail = f"{run.result['settled_by']} checked. Resuming this thread would repeat it."
            yield Finding("effect", title, detail, run.review.key, True)


def _errors(history: ArchivedHistory, steps: Steps, actor: Actor | None) -> Iterator[Finding]:
    raised = [step.key for step in steps.values() if step.summary.get("raised")]
    if not raised:
        return
    current = {key for key, _ in history.standing.failures}
    errors = {}
    # A subgraph's error is repeated by its callers, which are older, so the innermost wins.
    for key in dict.fromkeys([*raised[:1], *raised[-_MAX_EACH:]]):
        for task in history.tasks(key):
            if task.error is not None and not task.error.startswith("CancelledError("):
                error = masked_text(task.error, history.thread.source)
                digest = Tag.digest_of(Tag.Kind.ERROR, "", error_signature(error))
                errors[digest] = key, task, error
    shown = dict(list(errors.items())[-_MAX_EACH - 1 :])
    others = _others_with(shown, history.thread, actor)
    for digest, (key, task, error) in shown.items():
        stands = key in current and not task.finished
        line = story.failure_line(history, key, task, masks_for(history.thread.source))
        name = line.name if line else task.name
        title = f"{name} {'failed' if stands else 'raised an error earlier'}"
        detail = one_line(error, 300)
        yield Finding("error", title, detail, key, stands, digest, others.get(digest, 0))


def _tool_errors(history: ArchivedHistory, steps: Steps, actor: Actor | None) -> Iterator[Finding]:
    """Tools whose result was an error. The model was told, and the run went on."""
    thread, alike = history.thread, defaultdict(list)
    failed = [step for step in steps.values() if step.tool_errors][-_FAILED_STEPS_READ:]
    stories = stories_of(thread, failed)
    for step in failed:
        for line in stories.get(step.key, ()):
            if line.kind == story.FAILED:
                digest = Tag.digest_of(Tag.Kind.ERROR, line.name, line.signature)
                alike[digest].append((step.key, line))
    latest = sorted(alike.items(), key=lambda pair: pair[1][-1][0].checkpoint_id)
    shown = dict(latest[-_MAX_EACH:])
    others = _others_with(shown, thread, actor)
    for digest, (*repeats, (key, line)) in shown.items():
        title = f"{line.name or 'A tool'} failed"
        title += f" {len(repeats) + 1} times" if repeats else ""
        yield Finding("tool_error", title, line.text, key, False, digest, others.get(digest, 0))
    if untold := [s for s in failed if s.key not in stories and "raised" not in s.summary]:
        yield Finding("tool_error", "A tool failed", "", untold[-1].key)


def _others_with(errors: Collection[int], thread: Thread, actor: Actor | None) -> dict[int, int]:
    """How many other threads have each of these errors."""
    if not errors:
        return {}
    known = listed_threads(actor).filter(pk=OuterRef("thread")).exclude(pk=thread.pk)
    elsewhere = Tag.objects.filter(Exists(known), digest__in=errors)
    return dict(elsewhere.values_list("digest").annotate(count=Count("pk")))


def _clashes(history: ArchivedHistory, steps: Steps, catalog: Catalog) -> Iterator[Finding]:
    graph = catalog.match(history.thread).graph
    dead_ends = [
        key
        for key, step in steps.items()
        if len(step.summary.get("next", ())) > 1 and steps.result_of(key) == key
    ]
    for key in dead_ends[-_MAX_EACH:]:
        tasks = [task for task in history.tasks(key) if task.scheduled]
        writers = defaultdict(list)
        for task in tasks if all(task.finished for task in tasks) else ():
            for name in {write.channel for write in task.writes}:
                writers[name].append(task.name or "?")
        declared = level_of(graph, key.ns).get("fields", {}) if graph else {}
        for name, nodes in sorted(writers.items()):
            has_reducer = declared.get(name, {}).get("reducer")
            if len(nodes) > 1 and channels.is_state(name) and not has_reducer:
                known = name in declared
                detail = (
                    f"{'It has no reducer, so' if known else 'If it has no reducer,'} LangGraph "
                    "stopped the run here with InvalidUpdateError, which it does not store."
                )
                yield Finding("clash", f"{tally(nodes)} wrote {name} at once", detail, key, known)


def _users(history: ArchivedHistory) -> Iterator[Finding]:
    by_name, source = defaultdict(list), history.thread.source
    where = "WHERE thread_id = %s AND kind = %s ORDER BY checkpoint_id LIMIT 2000"
    for tag in _TAGS.select(where, [history.thread.pk, Tag.Kind.KEY.value]):
        if re.fullmatch(USER_KEY, tag.name.rpartition(".")[2], re.IGNORECASE):
            by_name[tag.name].append(tag)
    for name, tags in by_name.items():
        if len(tags) > 1:
            values = ", ".join(masked_field(name, tag.value, source) for tag in tags[:5])
            detail = (
                f"{name} was {values}. The later ones continued from what the earlier had said."
            )
            key = Key(tags[1].ns, tags[1].checkpoint_id)
            yield Finding("users", f"{len(tags)} users share this thread ID", detail, key, True)


def _log_lines(
    history: ArchivedHistory, steps: Steps, lines: QuerySet[LogLine]
) -> Iterator[Finding]:
    if lines.query.is_empty():
        return
    lines = lines.filter(level__gte=logging.WARNING).order_by("-level", "time")
    alike = defaultdict(list)
    for link in link_lines(history.thread, list(lines[:_LINES_READ])):
        alike[link.line.level, link.line.message].append(link)
    for link, *repeats in list(alike.values())[:_MAX_EACH]:
        in_node = link.exact or link.running
        started = steps.get(link.checkpoint) if link.checkpoint and in_node else None
        nodes = set(started.summary.get("next", ())) - {channels.START} if started else set()
        node = link.line.node or (nodes.pop() if len(nodes) == 1 else "The application")
        title = f"{'A tool' if node == 'tools' else node} logged {link.level}"
        title += f" {len(repeats) + 1} times" if repeats else ""
        title += "" if link.exact else " (linked by time)"
        yield Finding("log", title, one_line(link.line.message, 300), link.step_in(steps))


def _unanswered_calls(history: ArchivedHistory) -> Iterator[Finding]:
    thread = history.thread
    values = history.state(thread.head).values if thread.head else {}
    for value in values.values():
        messages = list(filter(None, map(as_message, value))) if isinstance(value, list) else []
        missing: list[dict[str, Any]] = []
        waiting: list[dict[str, Any]] = []
        for message in messages:
            if message.role == "tool":
                answered = message.fields.get("tool_call_id")
                waiting = [call for call in waiting if call.get("id") != answered]
            else:  # results follow their call directly, and some models use an ID again
                missing += waiting
                waiting = [call for call in message.tool_calls if isinstance(call, dict)]
        # The newest calls are not overdue while the thread still has work to do.
        missing += waiting if thread.status == "done" else []
        if missing:
            names = tally(str(masked(call.get("name"), thread.source)) for call in missing)
            title = f"{counted(len(missing), 'tool call')} got no result"
            detail = f"{names}. Most model providers reject such a conversation."
            yield Finding("tool_call", title, detail, thread.head)


def _dropped_input(steps: Steps) -> Iterator[Finding]:
    firsts: dict[str, Key] = {}
    for step in steps.values():
        # A subgraph is handed its caller's state, of which it is meant to use only a part.
        for name in () if step.ns else step.summary.get("dropped", ()):
            firsts.setdefault(name, step.key)
    if firsts:
        detail = "The graph's input schema has no such field, so no node ever saw the value."
        title = f"The graph dropped {one_line(', '.join(firsts), 100)} from its input"
        yield Finding("dropped_input", title, detail, next(iter(firsts.values())))


def _stall(history: ArchivedHistory) -> Iterator[Finding]:
    thread = history.thread
    if thread.stalled and not thread.deleted_at:
        title = f"The run stalled before {', '.join(own_nodes(thread.next)) or 'its next step'}"
        detail = "A store cannot tell an undeclared breakpoint from a slow node or a dead process."
        yield Finding("stalled", title, detail, thread.head)


def _slow_steps(history: ArchivedHistory, steps: Steps, catalog: Catalog) -> Iterator[Finding]:
    thread = history.thread
    stops = {*thread.source.interrupt_before}
    for graph in catalog.described(thread).candidates:
        levels = graph.info.get("levels", {})  # none, if it has never loaded
        stops.update(node for level in levels.values() for node in level["before"])
    timed = []
    for step in steps.values():
        parent, seconds = steps.get(step.parent), steps.seconds(step)
        if parent is None or seconds is None or step.origin != "loop" or parent.origin != "loop":
            continue
        # Time spent waiting for a person or for a retry is not the node's.
        at_breakpoint = stops & {"*", *parent.summary.get("next", ())}
        waited = at_breakpoint or parent.summary.keys() & {"asked", "raised"}
        if not waited and parent.summary.get("run") == step.summary.get("run"):
            timed.append((seconds, step))
    timed.sort(key=lambda pair: -pair[0])
    for index, (seconds, step) in enumerate(timed[:_MAX_EACH] if len(timed) > 1 else ()):
        usual = median(other for other, _ in timed[:index] + timed[index + 1 :])
        if seconds >= max(_SLOW_SECONDS, _SLOW_FACTOR * usual):
            detail = (
                f"Other steps take about {duration(usual)}. It was slow, or the run was paused."
            )
            yield Finding("slow", f"{_name(step)} took {duration(seconds)}", detail, step.key)


def _growth(steps: Steps) -> Iterator[Finding]:
    jumps = []
    for step in steps.values():
        parent = steps.get(step.parent)
        before, after = parent.summary.get("size", 0) if parent else 0, step.summary.get("size", 0)
        if has_grown(before, after):
            jumps.append((before, after, step))
    for before, after, step in jumps[:_MAX_EACH]:
        title = f"{_name(step)} grew the state from {size(before)} to {size(after)}"
        changed = ", ".join(step.summary.get("changed", ()))
        yield Finding("growth", title, changed and f"It changed {changed}.", step.key)


def _loops(history: ArchivedHistory, steps: Steps) -> list[Finding]:
    """Cycles whose last rounds wrote the same things. Only the newest cycles are examined."""
    cycles = _cycles(steps)[-_MAX_CANDIDATES:]
    examined = [run[-(_REPEATS + 1) * length :] for run, length in cycles]
    history.preload_writes([step.parent for run in examined for step in run])
    loops = []
    for (run, length), tail in zip(cycles, examined, strict=True):
        # The last round may be the one that finally broke out.
        windows = (tail[-_REPEATS * length :], tail[: _REPEATS * length])
        if any(_repeats(history, window, length) for window in windows):
            nodes = [node for step in run[:length] for node in step.summary["nodes"]]
            title = f"{' → '.join(own_nodes(nodes) or nodes)} went round {len(run) // length} times"
            detail = "Its last rounds did the same as each other."
            loops.append(Finding("loop", title, detail, run[-1].key))
    return loops[-_MAX_EACH:]


def _cycles(steps: Steps) -> list[tuple[list[Step], int]]:
    """Each stretch of steps that goes round the same nodes, with the length of one round."""
    chains: dict[Key, list[Step]] = {}
    for step in steps.values():
        if step.origin == "loop" and step.summary.get("nodes"):
            chain = chains.pop(step.parent, [])
            chain.append(step)
            chains[step.key] = chain
    found = []
    for chain in chains.values():
        names, taken = [step.summary["nodes"] for step in chain], set[int]()
        for length in range(1, min(_LONGEST_CYCLE, len(chain) // _REPEATS) + 1):
            start = 0
            for end in range(length, len(chain) + 1):
                if end == len(chain) or names[end] != names[end - length]:
                    if end - start >= _REPEATS * length and not taken.issuperset(range(start, end)):
                        found.append((chain[start:end], length))
                        taken.update(range(start, end))
                    start = end - length + 1
    return sorted(found, key=lambda cycle: cycle[0][-1].checkpoint_id)


def _repeats(history: ArchivedHistory, window: list[Step], length: int) -> bool:
    """Whether rounds wrote the same. A moving counter is progress, unless messages repeat."""
    outputs, counted, talked = [], False, False
    for step in window:
        writes = [w for w in history.writes(step.parent) if w.channel not in channels.OWN_WRITES]
        writes.sort(key=lambda write: write.order)
        values = [(w.channel, decode(w.value)) for w in writes if channels.is_state(w.channel)]
        changed = step.summary.get("changed", ())
        counted |= any(type(value) in (int, float) and name in changed for name, value in values)
        talked |= any(as_message(value) or is_conversation(value) for _, value in values)
        if not writes or any(type(value) is float and name in changed for name, value in values):
            return False
        outputs.append(
            [(name, _essence(value)) for name, value in values if type(value) is not int]
        )
    return outputs[length:] == outputs[:-length] and (talked or not counted)


def _essence(value: Any) -> Any:
    """A message less its IDs and usage, which differ even when it says the same."""
    if isinstance(value, list):
        return list(map(_essence, value))
    if message := as_message(value):
        calls = [(c.get("name"), c.get("args")) for c in message.tool_calls if isinstance(c, dict)]
        return message.role, message.content if not calls else None, calls
    return value
