"""Gathering a thread's evidence, and rendering it as one HTML report that prints well."""

import datetime as dt
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from django.contrib.staticfiles import finders
from django.db import DatabaseError, InterfaceError, transaction
from django.db.models import Max, Q
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.safestring import mark_safe

from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission, require
from timetravel.archive.history import ArchivedHistory, Step, Steps
from timetravel.archive.status import lock_thread
from timetravel.audit.events import Actor, Event
from timetravel.audit.export import extract_lines, record_export, signed_lines
from timetravel.audit.external_changes import notice_outside
from timetravel.audit.log import with_experiments
from timetravel.audit.seals.actions import seal
from timetravel.audit.seals.digests import seal_entries
from timetravel.audit.seals.verification import check_thread
from timetravel.audit.signatures import Line, public_key
from timetravel.audit.trail import TrailReader, entry_of
from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.diffs import Change, diff_fields
from timetravel.formats.english import tally
from timetravel.formats.history import State
from timetravel.formats.masks import unsealed
from timetravel.formats.messages import as_message
from timetravel.formats.rows import Key
from timetravel.formats.values import MASK, plain
from timetravel.models import AuditEntry, Note, Thread
from timetravel.reviews.history import WORDS, WorkOutcome
from timetravel.reviews.receipts import receipts_of
from timetravel.threads.logs.entries import level_name
from timetravel.threads.logs.links import LineLink, lines_of, link_lines

_LOG_TEXTS = ("logger", "message", "traceback")
_LOG_PLACES = ("checkpoint_id", "ns", "node", "task_id")
_PAGE = 500

_MAX_VALUE_CHARS = 4000
_ONE_LINE = 70
Fact = tuple[str, str]

_MAX_STEP_LINES = 50
_ORIGINS = {"input": "Input", "update": "Edit", "fork": "Fork"}


class Evidence:
    """Everything that a thread's report and bundle tell.

    Making one seals what is new, checks the seals, and records an export.
    """

    def __init__(self, *, actor: Actor, thread: Thread, reveal: str | None, what: str) -> None:
        require(actor, Permission.AUDIT, thread.source)
        if unmasked := reveal is not None:
            require(actor, Permission.UNMASK, thread.source)
        if thread.source.capabilities.for_experiments:
            raise Invalid("An experiment is not sealed, so it has no evidence. Use its origin.")
        self.key = public_key()
        itself = Thread.objects.filter(pk=thread.pk)
        notice_outside(itself)
        seal(itself)
        with transaction.atomic():
            # With the lock, an erasure either comes first or takes this entry's details too.
            self.thread = lock_thread(thread.pk)
            record_export(actor, self.thread, {"what": what}, reveal)
        self.actor, self.masks = actor, None if unmasked else masks_for(thread.source)
        self.check = check_thread(self.thread)
        self.last_seal = seal_entries(thread).aggregate(last=Max("seq"))["last"] or 0

    def shown(self, value: Any) -> Any:
        return self.masks.value(value) if self.masks else unsealed(value)

    @cached_property
    def about(self) -> dict[str, Any]:
        # An acknowledgement explains a change to this installation. A recipient still hears of it.
        thread, findings = self.thread, [*self.check.findings, *self.check.acknowledged]
        return {
            "thread_id": self.shown(thread.thread_id),
            "thread_key": thread.pk,
            "source": thread.source.name,
            "status": thread.status,
            "masked": self.masks is not None,
            "made_by": self.actor.name,
            "seal_check": self.check.summary,
            "unchecked": self.shown(self.check.unchecked),
            "findings": [found.as_json() for found in findings],
        }

    @cached_property
    def trail(self) -> list[Line]:
        seals = seal_entries(self.thread).filter(seq__lte=self.last_seal).values("seq")
        keys = with_experiments([self.thread.pk])
        entries = AuditEntry.objects.filter(Q(thread_key__in=keys) | Q(seq__in=seals))
        lines = extract_lines(entries, {"thread": str(self.thread.pk)})
        return list(signed_lines(lines, TrailReader(unmasked=self.masks is None)))

    @cached_property
    def receipts(self) -> list[Any]:
        return [receipt.as_json(mask=bool(self.masks)) for receipt in receipts_of(self.thread)]

    def links(self) -> Iterator[LineLink]:
        lines = lines_of(self.thread).iterator(chunk_size=_PAGE)
        while page := list(islice(lines, _PAGE)):
            yield from link_lines(self.thread, page)

    def log_lines(self) -> Iterator[Line]:
        for line in (link.line for link in self.links()):
            fields = {"time": line.time.isoformat(), "level": line.level}
            fields |= {name: self.shown(getattr(line, name)) for name in (*_LOG_TEXTS, "fields")}
            yield fields | {name: getattr(line, name) for name in _LOG_PLACES}


def render_report(evidence: Evidence, *, standalone: bool, reload_address: str = "") -> bytes:
    """The report as HTML. A standalone one holds its stylesheet, which a page may only link to."""
    thread, story = evidence.thread, _Story(evidence)
    entries = [entry_of(line) for line in evidence.trail if "seq" in line]
    stylesheet = Path(str(finders.find("timetravel/report.css")))
    context = {
        "about": evidence.about,
        "keys": _as_facts(evidence.shown(thread.keys)),
        "subject": thread,
        "made_at": _utc(timezone.now()),
        "period": (_utc(thread.started_at), _utc(thread.updated_at)),
        "key": evidence.key,
        "head": evidence.trail[-1],
        "seals": [entry["seq"] for entry in entries if entry["event"] == Event.SEALED],
        "entries": [_entry(entry) for entry in entries if entry["event"] != Event.SEALED],
        "receipts": list(map(_receipt, evidence.receipts)),
        "steps": list(story),
        "final": _as_facts(evidence.shown(story.final.values)),
        "notes": [
            (note.actor_name, _utc(note.created_at), _note(evidence, note))
            for note in thread.notes.order_by("pk")
        ],
        "reload_address": reload_address,
        "style": standalone and mark_safe(stylesheet.read_text("utf-8")),
    }
    html = render_to_string("timetravel/audit/bundles/report.html", context)
    return html.encode(errors="backslashreplace")


def _entry(entry: dict[str, Any]) -> dict[str, Any]:
    facts = [*_change_facts(entry["display"].changes), *_as_facts(entry["display"].facts)]
    return entry | {"at": _utc(entry["at"]), "facts": facts}


def _words(outcome: str) -> str:
    return WORDS.get(outcome, outcome)  # it may be masked


def _history_line(entry: dict[str, Any]) -> str:
    parts = [f"{entry['by']['name']} {entry['did']}, {_utc(entry['by']['at'])}"]
    parts += [f"{name}: {_as_text(entry[name])}" for name in ("edits", "results") if entry[name]]
    parts += [f"{left['name']} {_words(left['outcome'])}" for left in entry["unfinished"]]
    return "; ".join(filter(None, [*parts, "voided" if entry["voided"] else entry["status"]]))


def _who_and_why(who: dict[str, Any]) -> str:
    signed = f"{who['name']}, {_utc(who['at'])}"
    return f"{signed}: {who['reason']}" if who["reason"] else signed


def _receipt(receipt: dict[str, Any]) -> dict[str, Any]:
    people = [("Decided by", receipt["decided_by"]), ("First approval", receipt["first_approval"])]
    facts = [(role, _who_and_why(who)) for role, who in people if who]
    named = {"Node": receipt["node"], "Proposed": receipt["proposed"]}
    named |= {f"Shown › {name}": value for name, value in receipt["shown"].items() if value}
    named |= {"Action": receipt["action"], "Answer": receipt["answer"]}
    named |= {"Answer in the store": receipt["stored_answer"]}
    named |= {"Answer confirmed": "the run saw its node take it" if receipt["confirmed"] else ""}
    for name, edit in (receipt["edits"] | receipt["argument_edits"]).items():
        # A field that is masked whole has one mask in place of both sides.
        sides = list(edit.values()) if isinstance(edit, dict) else [edit]
        named[f"Edited {name}"] = _as_edit(*sides) if len(sides) == 2 else _as_text(sides[0])
    for number, call in enumerate(receipt["calls"], 1):
        ran = f"{call['executed_tool']}({_as_text(call['executed'])})"
        fate = "executed: " + ("nothing" if call["executed"] is None else ran)
        if call["executed"] is None and call["outcome"] != WorkOutcome.NOT_RUN:
            allowed = call["allowed"]
            fate = f"{allowed['name']}({_as_text(allowed['args'])}) {_words(call['outcome'])}"
        fate += "".join(f"; earlier it {_words(tried)}" for tried in call["earlier"])
        proposed = f"{call['tool']}({_as_text(call['proposed'])})"
        named[f"Tool call {number}"] = f"{proposed} was {call['verdict']}; {fate}"
    for number, entry in enumerate(receipt["history"] if len(receipt["history"]) > 1 else (), 1):
        named[f"History {number}"] = _history_line(entry)
    named |= {"Then ran": tally(receipt["ran"]), "Changed": ", ".join(receipt["changed_fields"])}
    named |= {f"Run {receipt['run']}": receipt["status"], "Error": receipt["error"]}
    facts += _as_facts({name: v for name, v in named.items() if v not in (None, "", {})})
    return {"question": receipt["question"], "facts": facts}


class _Story:
    """The steps, oldest first, each with what it changed and what was logged."""

    def __init__(self, evidence: Evidence) -> None:
        self._shown, self._history = evidence.shown, ArchivedHistory(evidence.thread)
        self._steps = Steps(evidence.thread)
        self._last: tuple[Key | None, State] = None, State()
        self.final = State()  # the head's, once the steps have been iterated over
        self._lines: dict[Key | None, list[Fact]] = defaultdict(list)
        self._counts: Counter[Key | None] = Counter()
        for link in evidence.links():
            self._counts[key := link.step_in(self._steps)] += 1
            if self._counts[key] <= _MAX_STEP_LINES:
                label = f"{level_name(link.line.level)} log{'' if link.exact else ' (inferred)'}"
                self._lines[key].append((label.strip(), _as_text(self._shown(link.line.message))))
        self._outside = defaultdict(list)
        for action in evidence.thread.outside_actions.order_by("pk"):
            self._outside[action.ns, action.checkpoint_id].append(action.get_kind_display())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        latest: dict[str, str] = {}
        for step in self._steps.values():
            before, latest[step.ns] = latest.get(step.ns), step.checkpoint_id
            nodes = [node for node in step.summary.get("nodes", ()) if node != channels.START]
            yield {
                "checkpoint": step,
                "title": tally(nodes) or _ORIGINS.get(step.origin, "Start"),
                "branches": step.parent in self._steps and step.parent_id != before,
                "time": _utc(step.time),
                "subgraph": channels.graph_path(step.ns),
                "marks": [*self._outside[step.key], *self._marks(step)],
                "facts": list(self._facts(step)),
            }

    def _marks(self, step: Step) -> Iterator[str]:
        if step.parent_id and step.parent not in self._steps:
            yield "The step before it is not stored"
        if step.gone:
            yield "No longer at the source"
        if flaw := step.summary.get("flaw"):
            yield f"Unreadable: {flaw}"

    def _facts(self, step: Step) -> Iterator[Fact]:
        history = self._history
        try:
            known = self._last[0] == step.parent
            before = self._last[1] if known else history.state(step.parent)
            state, tasks = history.state(step.key), history.tasks(step.key)
        except (DatabaseError, InterfaceError):
            raise
        except Exception:  # a report is needed most when the archive was tampered with
            yield "Damaged", "The archived bytes of this step cannot be read."
            return
        self._last = step.key, state
        if step.key == history.thread.head:
            self.final = state
        if isinstance(state.input, dict):
            yield from _as_facts(self._shown(state.input))
        elif state.input is not None:
            yield "Input", _as_text(self._shown(state.input))
        if not state.problem:
            yield from _change_facts(self._shown(diff_fields(before.values, state.values)))
        changed = step.summary.get("changed", ())
        yield from ((name, note) for name, note in state.notes.items() if name in changed)
        for task in tasks:
            asked = [("asked", question.value) for question in task.interrupts]
            said = [*asked, *(("was answered", answer) for answer in task.answers)]
            said += [("raised", task.error)] if task.error is not None else []
            for verb, value in said if task.name else ():
                yield f"Then {task.name} {verb}", _as_text(self._shown(value))
        yield from self._lines[step.key]
        if (more := self._counts[step.key] - _MAX_STEP_LINES) > 0:
            yield "More logs", f"{more:,} more lines are in the bundle's logs.jsonl."


def _utc(time: dt.datetime | str | None) -> str:
    if isinstance(time, str) and MASK in time:  # a pattern for dates of birth matches any date
        return time
    time = dt.datetime.fromisoformat(time) if isinstance(time, str) else time
    return f"{time.astimezone(dt.UTC):%Y-%m-%d %H:%M:%S}" if time else "time unknown"


def _as_text(value: Any) -> str:
    text = _whole_text(value)
    if (more := len(text) - _MAX_VALUE_CHARS) > 0:
        return f"{text[:_MAX_VALUE_CHARS]}… ({more:,} more characters are in the bundle's files)"
    return text


def _whole_text(value: Any) -> str:
    if message := as_message(value):
        calls = (call for call in plain(message.tool_calls) if isinstance(call, dict))
        said = [_whole_text(message.content)] if message.content else []
        said += [f"calls {call.get('name')}({_whole_text(call.get('args'))})" for call in calls]
        return f"{message.role}: " + "\n".join(said)
    if isinstance(value, list) and value and all(map(as_message, value)):
        return "\n".join(map(_whole_text, value))
    data = plain(value)
    return data if isinstance(data, str) and data else json.dumps(data, ensure_ascii=False)


def _as_facts(values: dict[Any, Any]) -> list[Fact]:
    return [(str(name), _as_text(value)) for name, value in values.items()]


def _as_edit(before: Any, after: Any) -> str:
    old, new = _as_text(before), _as_text(after)
    return f"before: {old}\nafter: {new}" if len(old) + len(new) > _ONE_LINE else f"{old} → {new}"


def _change_facts(changes: Iterable[Change], path: str = "") -> Iterator[Fact]:
    for change in changes:
        name = f"{path} › {change.name}" if path else change.name
        if change.parts:
            yield from _change_facts(change.parts, name)
        elif change.kind == "changed":
            yield name, _as_edit(change.before, change.after)
        elif change.kind == "added":
            yield name, _as_text(change.after)
        else:
            yield name, f"removed: {_as_text(change.before)}"


def _note(evidence: Evidence, note: Note) -> str:
    if note.changed_at is None:
        return str(evidence.shown(note.text))
    if note.withdrawn_by:
        return f"(Withdrawn by {note.withdrawn_by}, {_utc(note.changed_at)}.)"
    return f"{evidence.shown(note.text)}\n(Corrected {_utc(note.changed_at)}.)"
