"""Recognising the usual secrets: by the name that they go under, and by their shape."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache

Span = tuple[int, int]
# Raise this when more is masked by default, so that the search index is built again.
VERSION = 4

# Insurers, shops and banks have authorizations too, and reviewers need to read those.
_BUSINESS = "prior|pre|payment|card|purchase|return|refund|work|travel"
_SECRET_NAME = re.compile(
    r"secret(?!ar|ion)|passw(or)?d(?!less)|passphrase|credential(?!ing|ed)|authorization"
    r"|cookie(?!_(preferences|settings|banner))|(?<!pall)bearer(?!_(bond|share))"
    r"|(api|access|private|signing|license|encryption|subscription)_?key(?!word)"
    r"|token(_?\d*$|_(id|value)$)|(access|refresh|auth|api)_?tokens$|(^|_)(dsn|jwt|pwd)$"
)
# Names that say something about a secret, or count a model's tokens.
_ORDINARY_NAME = re.compile(
    r"_(count|length|limit|type|status|state|required|enabled|policy|consent|amount|reason"
    r"|at|date|expiry|expires|ttl|name|error)$|(^|_)(per|first|last|eos|bos|pad|stop)_token$"
    r"|(^|_)(page|continuation|idempotency)_token$"
    rf"|(^|_)({_BUSINESS})_?authorizations?(_code)?$"
    r"|authorization_(id|number|total|currency|notes?|decision|result)$"
)
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]")
# Searching for these is many times faster than any pattern, and most text has none of them.
_HINTS = ["secret", "passw", "passp", "credential", "authorization", "cookie", "bearer"]
_HINTS += ["key", "token", "dsn", "jwt", "pwd"]
_SHAPES = [
    (hint, re.compile(pattern))
    for hint, pattern in {
        "://": r"://[^/:@\s]*:(?!\d+[?#][\w-]+=)(?P<secret>[^/\s]+)@",
        "Bearer ": r"Bearer (?P<secret>[\w.~+/=-]{16,})",
        "sk-": r"sk-(?<![\w-]sk-)(?=[\w-]{0,60}\d)[\w-]{20,}",
        "k_live_": r"\b[sr]k_live_\w{16,}",
        "lsv2_": r"\blsv2_\w{20,}",
        "AKIA": r"\bAKIA[0-9A-Z]{16}\b",
        "AIza": r"\bAIza[\w-]{35}",
        "ghp_": r"\bghp_\w{30,}",
        "github_pat_": r"\bgithub_pat_\w{30,}",
        "xox": r"\bxox[abpr]-[\w-]{10,}",
        ".eyJ": r"(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*",
        "PRIVATE KEY": r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END[A-Z ]*-----|\Z)",
    }.items()
]
_NAMED = re.compile(r"(?<![\w.@-])([A-Za-z_@][\w.@-]{0,99}+)(?:\\?[\"']\s*:\s*|: ?| ?= ?)")
_PROSE = re.compile(r"(?!bearer|basic)[a-z]+ [a-z]+\b(?![=:])")
_NO_VALUE = re.compile(r"(?:null|None|[Tt]rue|[Ff]alse)(?![^\s,)}\]])")
_VALUE = re.compile(
    r'"((?:[^"\\\n]|\\.)*+)"|\'((?:[^\'\\\n]|\\.)*+)\'|\\"([^"\n]*)\\"'
    r"|(\*{10}(?=[}\])\"'\\])|(?:(?i:bearer|basic) )?[^\s,&]+)"
)
# These headers' values have spaces in them.
_HEADERS = {
    "authorization": re.compile(
        r"(?i:token|api-?key|key|bot|negotiate|ntlm|ssws|dpop) [^\s,&\"'\\]+"
        r"|(?i:digest|oauth|aws4-[\w-]+) \w+=[^\n]+"
    ),
    "cookie": re.compile(r"[\w.-]+=[^\s;]*(?:; ?[\w.-]+=[^\s;]*)+"),
}
_AFTER_BUSINESS = re.compile(rf"(?i)\b({_BUSINESS}) \Z")
_BRACKETS = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|([\[{])|([\]}])""")


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    words = _WORD_BREAK.sub("_", name[-200:]).lower()
    return bool(_SECRET_NAME.search(words)) and not _ORDINARY_NAME.search(words)


def may_name_a_secret(lowered: str) -> bool:
    return any(hint in lowered for hint in _HINTS)


def matches(pattern: re.Pattern[str], text: str) -> Iterator[Span]:
    """Where a pattern has a group named `secret`, only that part counts."""
    group = "secret" if "secret" in pattern.groupindex else 0
    return (found.span(group) for found in pattern.finditer(text) if found[group])


def shaped_secrets(text: str) -> Iterator[Span]:
    """Passwords in URLs, and the keys of well-known services."""
    for hint, pattern in _SHAPES:
        if hint in text:
            yield from matches(pattern, text)


def named_secrets(text: str, is_secret: Callable[[str], bool]) -> Iterator[Span]:
    """What follows a secret's name and `=` or `:`, as in a query string, JSON or a `repr`."""
    place = 0
    for name in _NAMED.finditer(text):
        start = name.end()
        if name.start() < place or not is_secret(name[1]):
            continue
        header = _HEADERS.get(_WORD_BREAK.split(name[1])[-1].rpartition("_")[2].lower())
        if whole := header and header.match(text, start):
            place = whole.end()
            yield whole.span()
        elif _is_prose(name):
            continue
        elif text[start : start + 1] in ("{", "["):
            place = _end_of_brackets(text, start)
            yield start, place
        elif not _NO_VALUE.match(text, start) and (value := _VALUE.match(text, start)):
            place = value.end()
            if value[value.lastindex or 0]:
                yield value.span(value.lastindex or 0)


def _is_prose(name: re.Match[str]) -> bool:
    """Such as "bad credentials: the user is locked", `TokenError: 5`, or `token= next=1`."""
    if name[1].endswith(("Error", "Exception")) or name[0] == f"{name[1]}= ":
        return True
    before = name.string[max(name.start() - 20, 0) : name.start()]
    if name[0].lower() == "authorization: " and _AFTER_BUSINESS.search(before):
        return True
    return name[0] == f"{name[1]}: " and bool(_PROSE.match(name.string, name.end()))


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for found in _BRACKETS.finditer(text, start):
        depth += bool(found[1]) - bool(found[2])
        if not depth:
            return found.end()
    return len(text)
