"""Reading the sentence that a question puts, and whether yes or no answers it.

The graph does not say what it expects, so this goes by English wording. It errs towards saying no:
a reviewer can still send `true` as JSON, whereas `true` sent for a birthdate breaks the thread.
"""

import re
from typing import Any

_PROMPT_KEYS = ("question", "prompt", "message", "title", "description", "text", "task")


def _any_of(words: str) -> str:
    return rf"(?:{'|'.join(words.split())})\b"


_AUXILIARIES = _any_of(
    "am is are was were do does did has have had can could may might must shall should will would"
)
_STATES = _any_of("ok okay ready sure correct right good fine happy safe done all looks? sounds?")
# "Send this transfer?" leaves out its "Shall I".
_ACTIONS = _any_of("""
    accept activate add allow apply archive assign ban block book buy call cancel carry change
    charge close commit continue create credit debit delete deploy disable drop email enable erase
    escalate execute export file go grant import install issue keep launch let lock mail make
    merge migrate move notify open overwrite pay permit place post proceed publish purchase purge
    push really refund release remove renew replace reserve reset restart restore resume retry
    revoke roll run save schedule send ship sign start stop submit suspend transfer try unlock
    update upgrade upload use wipe wire write
""")
_DETAILS = _any_of(
    "address amount code date id name number reason size time title type method details?"
)
_WANTS_A_VALUE = re.compile(
    r"\b(?:what|which|who|whom|whose|when|where|why|how)\b[^.?!]*\?"
    r"|(?:^|[.?!:,]\s+)(?:what|which|how)\b"
    r"|(?:^|[.?!:,]\s+|\b(?:please|you|and|or)\s+)"
    + _any_of("tell provide enter type give describe specify explain choose select pick share list")
    + r"(?!:| of\b)"
    + r"|\b(?:confirm|verify|send me|have|know|get|ask for)\s+your\b"
    + rf"|^\w+ {_DETAILS}\?"
    + r"|\bor\b(?! (?:not|no|reject|deny|decline)\b)[^.?!]*\?"
)
_CLOSED = re.compile(rf"(?:^|[.?!:,]\s+)(?:{_AUXILIARIES}|{_STATES}|{_ACTIONS}).*\?")
_APPROVAL = re.compile(r"(?<![a-z])(?:approv|confirm|authori[sz]|consent|permission|sign.?off)")
_SPELLED_OUT = re.compile(r"""\b(y(?:es)?)['"]?\s*(?:/|\bor\b)\s*['"]?(no?)\b""")


def prompt_of(value: Any) -> str:
    """The sentence that a payload puts to the reviewer, if it has one."""
    if isinstance(value, dict):
        value = next((value[key] for key in _PROMPT_KEYS if isinstance(value.get(key), str)), None)
    return value if isinstance(value, str) else ""


def yes_and_no(value: Any, node: str = "") -> tuple[Any, Any] | None:
    """What to send for Yes and for No, or None if the question does not call for them."""
    text = " ".join(prompt_of(value).lower().split())
    text = text if len(text) <= 1000 else f"{text[:500]} {text[-500:]}"
    if words := _SPELLED_OUT.search(text):
        return words[1], words[2]
    if _WANTS_A_VALUE.search(text):
        return None
    fields = value if isinstance(value, dict) else {}
    labels = [node, *fields, *(fields.get(key) for key in ("type", "kind", "action"))]
    about_approval = _APPROVAL.search(f"{text} {labels}".lower())
    return (True, False) if about_approval or _CLOSED.search(text) else None
