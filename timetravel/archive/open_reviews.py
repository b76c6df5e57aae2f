"""Opens and closes a thread's reviews to match what it waits for, and puts each in its queue."""

import datetime as dt
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from django.utils import timezone

from timetravel import conf
from timetravel.accounts.masking import masked, masks_for
from timetravel.accounts.safeguards import in_force
from timetravel.conditions import evaluate
from timetravel.formats import channels, excerpts
from timetravel.formats.cipher import is_encrypted
from timetravel.formats.decoder import decode
from timetravel.formats.english import tally
from timetravel.formats.masks import Masks
from timetravel.formats.questions import headline, prompt_of
from timetravel.formats.review_shapes import read_calls
from timetravel.formats.rows import Encoded, Key
from timetravel.formats.status import Question
from timetravel.formats.story import node_words
from timetravel.formats.values import one_line, plain, same
from timetravel.models import Decision, Review, Run, Source, Thread
from timetravel.models.fields import Confidential

from .business_keys import keys_for_conditions
from .graph_match import METADATA_NAMES, Catalog
from .history import ArchivedHistory, aware
from .mask_versions import stamp_of
from .recipes import Rebuilder

Identity = tuple[Key, str, int, str]
# The columns that `route` sets.
_ROUTED = (
    *("queue", "queues", "routed_by", "queued_at"),
    *("backlog", "for_end_user", "told", "escalated"),
)


def _identity(review: Review) -> Identity:
    return review.key, review.task_path, review.number, review.digest


def question_of(review: Review, history: ArchivedHistory) -> Question | None:
    """The review's question, if the thread is still at it."""
    for question in history.standing.questions:
        found = question.key, question.task.path, question.number, question.interrupt.digest
        if found == _identity(review):
            return question
    return None


def is_pending(review: Review, history: ArchivedHistory) -> bool:
    """Whether the thread still waits at this review. One that failed here may be tried again."""
    standing, retry = history.standing, review.status != Review.Status.OPEN
    if history.thread.deleted_at:
        return False
    if review.kind == Review.Kind.INTERRUPT:
        question = question_of(review, history)
        return question is not None and (retry or not question.crashed)
    failed_here = any(key == review.key for key, _ in standing.failures)
    return any(stop.key == review.key for stop in standing.stops) or (retry and failed_here)


def is_stuck(review: Review, history: ArchivedHistory, waiting: list[Review]) -> bool:
    """Whether the thread is unfinished where a run of ours left it, after this decided review.

    `waiting` is the thread's `pauses`. Work that waits at one of those is not stuck.
    """
    if history.thread.deleted_at or _moved_on(review, history):
        return False
    standing = history.standing
    gates = {pause.key for pause in waiting if pause.kind == Review.Kind.BREAKPOINT}
    stopped = any(key not in gates for key, _ in standing.busy)
    return bool(standing.failures or standing.unapplied or stopped) or is_pending(review, history)


def _moved_on(review: Review, history: ArchivedHistory) -> bool:
    """Whether the application has written a checkpoint since the review, or it was rolled back."""
    for head in history.standing.heads:
        outline = history.outline(head)
        later = head.ns in ("", review.ns) and head.checkpoint_id > review.checkpoint_id
        if (
            later
            and outline
            and (outline.origin == "fork" or channels.RUN_TAG not in outline.metadata)
        ):
            return True
    return False


def _passed_by_own_run(review: Review, history: ArchivedHistory) -> bool:
    """Whether one of its own runs got past it, having ended before the archive showed that."""
    heads = filter(None, map(history.outline, history.standing.heads))
    tags = [head.metadata.get(channels.RUN_TAG) for head in heads if head.origin == "loop"]
    return any(tags) and any(run in tags for run in review.runs.values_list("pk", flat=True))


def in_progress(review: Review, history: ArchivedHistory) -> list[str]:
    """The nodes that the application may be running now, and that resuming would start again.

    A question is stored as soon as it is asked, while its parallel siblings carry on.
    """
    busy, names = history.standing.busy, set()
    if busy:
        gates = history.thread.reviews.filter(kind=Review.Kind.BREAKPOINT)
        gates = gates.filter(checkpoint_id__in=[key.checkpoint_id for key, _ in busy])
        stopped = {gate.key for gate in gates.exclude(status=Review.Status.CLOSED)}
        names = {task.name or "?" for key, task in busy if key not in stopped}
    return sorted(names | ({review.node} if _answered_by_application(review, history) else set()))


def _answered_by_application(review: Review, history: ArchivedHistory) -> bool:
    """Whether the store has an answer that no task has finished with, so may be running now.

    Only `Command(resume=value)` leaves this trace. An answer keyed by interrupt ID leaves none.
    """
    head, question = history.thread.head, question_of(review, history)
    if head is None or question is None or question.task.error is not None:
        return False
    stored = history.thread.write_set.filter(
        channel=channels.RESUME, checkpoint_id__gte=head.checkpoint_id
    )
    given, used = None, []
    for write in Rebuilder(history.thread).writes(list(stored)):
        value = decode(write.value)
        if write.task_id != channels.NULL_TASK:
            used += value if isinstance(value, list) else [value]
        elif write.key == head:
            given = value
    return given is not None and not any(same(given, answer) for answer in used)


def may_have_ended(history: ArchivedHistory) -> list[str]:
    """The answered nodes that may have finished without a trace, and that resuming would repeat."""
    unsure = [question for question in history.standing.questions if question.may_have_ended]
    return sorted({q.task.name or "?" for q in unsure if not _asked_in_own_run(q, history.thread)})


def _asked_in_own_run(question: Question, thread: Thread) -> bool:
    """Whether a run of ours gave the answer before it. Such a run marks a node that ends."""
    before = thread.reviews.filter(
        **question.key._asdict(),
        task_path=question.task.path,
        number=question.number - 1,
        runs__status=Run.Status.SUCCEEDED,
        runs__decision__action=Decision.Action.RESUME,
    )
    return not thread.source.server_url and before.exists()


def pauses(history: ArchivedHistory, catalog: Catalog) -> list[Review]:
    """An unsaved review for each question and declared breakpoint at the live head."""
    thread, found = history.thread, []

    def add(key: Key, **fields: Any) -> None:
        outline = history.outline(key)
        asked_at = (outline and outline.time) or timezone.now()
        found.append(Review(thread=thread, asked_at=asked_at, **key._asdict(), **fields))

    for question in history.standing.waiting:
        add(
            question.key,
            kind=Review.Kind.INTERRUPT,
            task_path=question.task.path,
            number=question.number,
            digest=question.interrupt.digest,
            node=question.task.name or "",
            title=_title(question.stored, question.interrupt.value, thread.source),
            codec=question.stored.codec,
            payload=question.stored.data,
            position=question.position,
        )
    for stop in history.standing.stops:
        if declared := catalog.breakpoint_at(thread, stop):
            side, node = declared
            no_task = {"task_path": "", "number": 0, "digest": ""}
            title = _breakpoint_title(side, node)
            add(stop.key, kind=Review.Kind.BREAKPOINT, node=node, title=title, **no_task)
    return found


def _title(stored: Encoded, value: Any, source: Source) -> str:
    return "An encrypted question" if is_encrypted(stored) else headline(masked(value, source))


def _breakpoint_title(side: str, node: str) -> str:
    words = node_words(node).replace("the agent", "a step of the agent")
    return f"Paused {side} {words}"


def describe(review: Review, history: ArchivedHistory, key: Key | None = None) -> None:
    """Set what lists show of a review's request, and save it if it was saved before.

    A breakpoint, and a question that is only a sentence, show what the step is to act on. `key` is
    the checkpoint to read that from, if not the review's own.
    """
    thread, key = history.thread, key or review.key
    masks, found, heading = masks_for(thread.source), [], ""
    if review.kind == Review.Kind.INTERRUPT:
        found = excerpts.of_question(review.interrupt, masks)
        heading = _heading(review.interrupt.value, found, masks)
    if not found and not (state := history.state(key)).problem:
        # A server keeps the edits of a failed decision beside the state that they replace.
        edited = {w.channel for w in history.writes(key) if w.task_id == channels.NULL_TASK}
        state = replace(state, values={n: v for n, v in state.values.items() if n not in edited})
        found = excerpts.of_step(history, key, state, masks, review.task_path)
    request = {
        "rules": stamp_of(thread.source),
        "at": key.checkpoint_id,
        "heading": heading,
        "excerpts": plain(found[: excerpts.MAX_EXCERPTS]),
        "more": len(found[excerpts.MAX_EXCERPTS :]),
    }
    if thread.encrypted or is_encrypted(Encoded(review.codec, bytes(review.payload))):
        request = Confidential(request)
    if review.pk and request != review.request:
        Review.objects.filter(pk=review.pk).update(request=request)
    review.request = request


def _heading(value: Any, found: list[excerpts.Excerpt], masks: Masks) -> str:
    """A question without the values that its excerpts have. It is empty if it cannot be read."""
    if tools := [excerpt.tool for excerpt in found if excerpt.tool]:
        return one_line(f"Allow {tally(tools)}?")
    prompt = prompt_of(plain(masks.value(value)))
    return one_line(prompt) or ("How should this go on?" if found else "")


def retitle(history: ArchivedHistory) -> None:
    """Write its reviews' titles and requests again, as after the masking rules have changed."""
    thread = history.thread
    decided = Decision.objects.filter(review__thread=thread).order_by("pk")
    seen = dict(decided.values_list("review", "checkpoint_id"))
    for review in thread.reviews.all():
        if review.kind == Review.Kind.INTERRUPT:
            stored = Encoded(review.codec, bytes(review.payload))
            title = _title(stored, review.interrupt.value, thread.source)
        else:
            side = "after" if review.title.startswith("Paused after") else "before"
            title = _breakpoint_title(side, review.node)
        if review.title != title:
            Review.objects.filter(pk=review.pk).update(title=title)
        # One that was decided with edits has moved on from what was proposed.
        at = None if review.status in Review.WAITING else seen.get(review.pk)
        describe(review, history, Key(review.ns, at) if at else None)


def reconcile(history: ArchivedHistory, wanted: list[Review], known: list[Review]) -> list[Review]:
    """Close what no longer waits, and return the reviews that are new. Lock the thread first.

    `known` is the thread's reviews that wait, and all others at its heads or their edits.
    """
    if history.thread.deleted_at:
        wanted = []
    _follow_edits(history, known)
    new = {_identity(review): review for review in wanted}
    for review in known:
        asked = new.pop(_identity(review), None) is not None
        if review.status == Review.Status.CLOSED and asked:
            _set(review, Review.Status.OPEN)
        elif review.status == Review.Status.STUCK and not is_stuck(review, history, wanted):
            _set(review, Review.Status.DECIDED)
        elif review.status in Review.WAITING and not is_pending(review, history):
            if _passed_by_own_run(review, history) and is_stuck(review, history, wanted):
                _set(review, Review.Status.STUCK)
            else:
                _set(review, Review.Status.CLOSED, why_closed(review, history))
        elif review.status == Review.Status.OPEN and not asked:
            _set(review, Review.Status.CLOSED, Review.Closure.UNDECLARED)
    return list(new.values())


def edited_from(history: ArchivedHistory) -> dict[Key, Key]:
    """Each checkpoint that timetravel's own edits replaced, with the head that stands for it."""
    replaced = {}
    for head in history.standing.heads:
        for outline in history.ancestry(head):
            if not (outline.is_our_edit and outline.parent and history.next_nodes(head)):
                break
            replaced[outline.parent] = head
    return replaced


def _follow_edits(history: ArchivedHistory, known: list[Review]) -> None:
    replaced = edited_from(history) if known else {}
    taken = set(map(_identity, known))
    for review in known:
        head = replaced.get(review.key)
        moved = (head, *_identity(review)[1:])
        if head and review.status != Review.Status.CLOSED and moved not in taken:
            review.checkpoint_id = head.checkpoint_id
            review.routed_by = ""  # the edit may have moved it to another queue
            review.save(update_fields=["checkpoint_id", "routed_by"])
            taken.add(_identity(review))


def _set(review: Review, status: str, closure: str = "") -> None:
    review.status, review.closure = status, closure
    review.save(update_fields=["status", "closure"])


def why_closed(review: Review, history: ArchivedHistory) -> str:
    thread, stored = history.thread, history.stored(review.key)
    if thread.deleted_at:
        return Review.Closure.DELETED
    for task in history.tasks(review.key):
        if task.path == review.task_path and len(task.answers) > review.number:
            return Review.Closure.ANSWERED
    later = thread.checkpoint_set.filter(
        ns__in={"", review.ns}, checkpoint_id__gt=review.checkpoint_id
    )
    origin = later.order_by("checkpoint_id").values_list("origin", flat=True).first()
    if origin is None and stored and stored.gone:
        return Review.Closure.DELETED
    if origin is None and review.kind == Review.Kind.INTERRUPT:
        return Review.Closure.CHANGED
    if origin == "input":
        return Review.Closure.SUPERSEDED
    return Review.Closure.ANSWERED if origin in ("loop", None) else Review.Closure.MOVED


class Facts(Mapping[str, Any]):
    """What a condition can read. The state is decoded only if it is asked for."""

    def __init__(self, known: dict[str, Any], state: Callable[[], Any]) -> None:
        self.known, self._read_state = known, state

    @cached_property
    def _state(self) -> Any:
        return self._read_state()

    def __getitem__(self, root: str) -> Any:
        return self._state if root == "state" else self.known[root]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.known, "state"])

    def __len__(self) -> int:
        return len(self.known) + 1


def facts_of(review: Review, history: ArchivedHistory) -> list[Facts]:
    """One set for each tool call that the question is about, or one in all."""
    known = {"keys": keys_for_conditions(history), "payload": plain(review.interrupt.value)}
    asked = read_calls(review.interrupt)
    calls = [{"tool": call.name, "args": call.args} for call in asked.calls] if asked else [{}]
    return [Facts(known | call, lambda: plain(history.state(review.key).values)) for call in calls]


def queues_for(review: Review, facts: list[Facts], catalog: Catalog) -> list[str]:
    """The first queue that each tool call matches. The general queue has no name.

    The review is listed in the first of these, so one with its own reviewers comes first.
    """
    queues = in_force().queues
    by_graph = any(queue.graphs for queue in queues.values())
    possible = possible_queues(review, graph_names(review.thread, catalog) if by_graph else set())
    matched = {
        next((name for name, when in possible.items() if not when or evaluate(when, found)), "")
        for found in facts
    }
    listed = [
        (name, queues.get(name, conf.QueueConfig())) for name in (*queues, "") if name in matched
    ]
    listed.sort(key=lambda entry: (entry[1].for_end_user, not entry[1].reviewers))
    return [name for name, _ in listed]


def possible_queues(review: Review, graphs: set[str]) -> dict[str, str]:
    """The `when` of each queue whose other selectors match the review, in the queues' order."""
    asked = read_calls(review.interrupt)
    nodes = {*review.node.split(", "), *(asked.speaks_for_nodes if asked else ())}
    return {
        name: queue.when
        for name, queue in in_force().queues.items()
        if (not queue.sources or review.thread.source.name in queue.sources)
        and (not queue.nodes or nodes & set(queue.nodes))
        and (not queue.graphs or graphs & set(queue.graphs))
    }


def graph_names(thread: Thread, catalog: Catalog) -> set[str]:
    """The graphs that may have written it: known ones, or else those that its source names."""
    if found := catalog.described(thread).candidates:
        return {graph.name for graph in found}
    named = {str(thread.keys.get(name, "")) for name in METADATA_NAMES}
    return {thread.source.graph, *named} - {""}


def rules_digest() -> str:
    """A digest that changes when a review might belong to another queue."""
    rules = [
        (name, q.sources, q.graphs, q.nodes, q.when, q.for_end_user, not q.reviewers)
        for name, q in in_force().queues.items()
    ]
    return hashlib.sha256(ascii(rules).encode()).hexdigest()[:16]


def route(review: Review, history: ArchivedHistory, catalog: Catalog) -> None:
    """Put a review in its queue, and save it if it was saved before. Lock the thread first."""
    before, queues = [getattr(review, name) for name in _ROUTED], in_force().queues
    review.queues = queues_for(review, facts_of(review, history), catalog) if queues else [""]
    name = review.queues[0]
    if name != review.queue:  # each queue's reviewers hear of it, and get their whole period
        review.queue, review.queued_at, review.told = name, timezone.now(), Review.Told.NOTHING
        review.escalated = False
    review.routed_by = rules_digest()
    review.for_end_user = name in queues and queues[name].for_end_user
    review.backlog = aware(review.asked_at) < aware(_attached_at(history.thread.source))
    if review.pk and before != [getattr(review, name) for name in _ROUTED]:
        review.save(update_fields=_ROUTED)


def _attached_at(source: Source) -> dt.datetime:
    """When the backlog ends. A source that its first write creates is younger than that write."""
    by_writing = source.capabilities.live and not source.capabilities.synced
    margin = conf.current().quiet_period if by_writing else 0
    return source.attached_at - dt.timedelta(seconds=margin)
