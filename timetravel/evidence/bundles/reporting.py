"""The report: one HTML file that needs nothing else, and prints well."""

from pathlib import Path
from typing import Any

from django.contrib.staticfiles import finders
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.safestring import mark_safe

from timetravel.audit.events import Event
from timetravel.evidence.telling import entry_of
from timetravel.formats.wording import tally
from timetravel.reviews.attempts import WORDS, Outcome

from .gathering import Evidence
from .story import Story
from .wording import as_edit, as_facts, as_text, change_facts, utc


def render_report(evidence: Evidence, *, standalone: bool) -> bytes:
    """A page links to its stylesheet, as its security policy demands. A file holds a copy."""
    thread, story = evidence.thread, Story(evidence)
    entries = [entry_of(line) for line in evidence.trail if "seq" in line]
    context = {
        "about": evidence.about,
        "keys": as_facts(evidence.shown(thread.keys)),
        "subject": thread,
        "made_at": utc(timezone.now()),
        "period": (utc(thread.started_at), utc(thread.updated_at)),
        "key": evidence.key,
        "head": evidence.trail[-1],
        "seals": [entry["seq"] for entry in entries if entry["event"] == Event.SEALED],
        "entries": [_entry(entry) for entry in entries if entry["event"] != Event.SEALED],
        "receipts": list(map(_receipt, evidence.receipts)),
        "steps": list(story),
        "final": story.final_state(),
        "notes": [
            (note.actor_name, utc(note.created_at), evidence.shown(note.text))
            for note in thread.notes.order_by("pk")
        ],
        "style": standalone and _style(),
    }
    html = render_to_string("timetravel/evidence/report.html", context)
    return html.encode(errors="backslashreplace")


def _style() -> str:
    return mark_safe(Path(str(finders.find("timetravel/report.css"))).read_text("utf-8"))


def _entry(entry: dict[str, Any]) -> dict[str, Any]:
    told = entry["told"]
    return entry | {
        "at": utc(entry["at"]),
        "facts": [*change_facts(told.changes), *as_facts(told.facts)],
    }


def _words(outcome: str) -> str:
    return WORDS.get(outcome, outcome)  # it may be masked


def _history_line(entry: dict[str, Any]) -> str:
    parts = [f"{entry['by']['name']} {entry['did']}, {utc(entry['by']['at'])}"]
    parts += [f"{name}: {as_text(entry[name])}" for name in ("edits", "results") if entry[name]]
    parts += [f"{left['name']} {_words(left['outcome'])}" for left in entry["unfinished"]]
    return "; ".join(filter(None, [*parts, "voided" if entry["voided"] else entry["status"]]))


def _receipt(receipt: dict[str, Any]) -> dict[str, Any]:
    people = [("Decided by", receipt["decided_by"]), ("First approval", receipt["first_approval"])]
    facts = [
        (role, f"{who['name']}, {utc(who['at'])}" + f": {who['reason']}" * bool(who["reason"]))
        for role, who in people
        if who
    ]
    told = {"Node": receipt["node"], "Proposed": receipt["proposed"]}
    told |= {f"Shown › {name}": value for name, value in receipt["shown"].items() if value}
    told |= {"Action": receipt["action"], "Answer": receipt["answer"]}
    told |= {"Answer in the store": receipt["stored_answer"]}
    told |= {"Answer confirmed": "the run saw its node take it" if receipt["confirmed"] else ""}
    for name, edit in (receipt["edits"] | receipt["argument_edits"]).items():
        # A field that is masked whole has one mask in place of both sides.
        sides = list(edit.values()) if isinstance(edit, dict) else [edit]
        told[f"Edited {name}"] = as_edit(*sides) if len(sides) == 2 else as_text(sides[0])
    for number, call in enumerate(receipt["calls"], 1):
        ran = f"{call['executed_tool']}({as_text(call['executed'])})"
        fate = "executed: " + ("nothing" if call["executed"] is None else ran)
        if call["executed"] is None and call["outcome"] != Outcome.NOT_RUN:
            allowed = call["allowed"]
            fate = f"{allowed['name']}({as_text(allowed['args'])}) {_words(call['outcome'])}"
        fate += "".join(f"; earlier it {_words(tried)}" for tried in call["earlier"])
        proposed = f"{call['tool']}({as_text(call['proposed'])})"
        told[f"Tool call {number}"] = f"{proposed} was {call['verdict']}; {fate}"
    for number, entry in enumerate(receipt["history"] if len(receipt["history"]) > 1 else (), 1):
        told[f"History {number}"] = _history_line(entry)
    told |= {"Then ran": tally(receipt["ran"]), "Changed": ", ".join(receipt["changed_fields"])}
    told |= {f"Run {receipt['run']}": receipt["status"], "Error": receipt["error"]}
    facts += as_facts({name: v for name, v in told.items() if v is not None and v not in ("", {})})
    return {"question": receipt["question"], "facts": facts}
