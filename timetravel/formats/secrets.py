"""Recognising the usual secrets: by their name, by their shape, and by a label beside them.

A label is a name that stands beside a value and is not its key, as in `{"name": "API_KEY", "value":
"…"}`, `["Authorization", "…"]` or `psql --password …`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from .values import MASK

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
_LABEL_KEYS = ("name", "key", "header", "field", "label", "param", "parameter", "variable", "k")
# A browser's tools say by these where they type: with a selector, or in a few words.
_TARGET_KEYS = ("selector", "locator", "xpath", "element", "placeholder")
_TARGET_WORD = re.compile(r"(?i)[a-z][\w-]*+(?: (?:key|token)\b)?")
_WIDGET = re.compile(r"(?i)[_-]?(?:input|field|box)$")
# Beside `name` or `key`, `text` is a caption. Beside these, it is what was typed.
_TYPED_INTO = ("field", *_TARGET_KEYS)
_VALUE_KEY = re.compile(r"(.*?)(?:values?|val|(?<![a-z])v)")
_IDENTIFIER = re.compile(r"[A-Za-z_/:][\w./:-]{0,199}")
# A label of several words is more often a title, such as "The Secret Garden".
_FORM_LABEL = re.compile(
    r"(?i)(?:\w+ ){0,3}(?:password|passphrase|client secret"
    r"|(?:api|access|auth|private|secret|refresh) (?:key|token))"
)
_OPTION = re.compile(r"--?([A-Za-z][\w.-]{0,99})")
# These options say where a secret is, or that there is none.
_TAKES_NO_SECRET = re.compile(r"(?i)^(?:no|ask|with|use)-|-(?:file|path|stdin|env|prompt|jar)$")
_LOGIN = re.compile(r"(?!\d+:)[^\s:/]+:[^\s/]\S*")
# These options of curl mean other things elsewhere, so each gives its label only to such a shape.
_CURL_OPTIONS = {
    **dict.fromkeys(("-u", "--user", "--proxy-user"), ("password", _LOGIN)),
    "-b": ("cookie", re.compile(r"[\w.-]+=.+")),
}
# A browser's cookie is a credential, whatever it is called.
_COOKIE_KEYS = frozenset({"httponly", "http_only", "samesite", "same_site"})
_HEADER = re.compile(
    r"(?i)host|accept|connection|origin|referer|date|server|user-agent|set-cookie|cache-control"
    r"|(?:content|accept|proxy|transfer|access-control|sec|if|x)-[a-z-]+|:[a-z]+"
)
# A cookie is also a biscuit, so these show a list to be headers only by their values' shape.
_CREDENTIAL_HEADERS = {
    "authorization": re.compile(r"(?i)(?:basic|bearer|digest|token) \S"),
    "cookie": re.compile(r"[\w.-]+="),
}
# The usual fields of forms and settings. It leaves out those that people also pick as passwords,
# such as `user`, `secret` and `password` itself.
_FIELD_NAME = re.compile(
    r"(?i)e-?mail(?:[_-]?address)?|(?:user|first|last|full|display|host|db)[_-]?name|name"
    r"|phone(?:[_-]?number)?|address|city|country|zip|dob|ssn|otp|role|scope|port|database|url"
    r"|(?:(?:user|client|account|tenant|session)[_-]?)?id|(?:created|updated|expires)[_-]?(?:at|in)"
    r"|(?:confirm|current|repeat)[_-]?password|password[_-]?(?:confirm|confirmation|hash)"
    r"|(?:access|refresh|id)[_-]?token|token[_-]?type|client[_-]?secret|api[_-]?key"
    r"|authorization|host|accept|origin|user-agent|set-cookie|content-(?:type|length)"
    r"|x-(?:api-key|request-id|requested-with|csrf-?token)"
)
_FLAGS = r"(?: ++(?:--profile ++\S++|--?[A-Za-z]\S*+)){0,3}+"
_SETTING = re.compile(
    rf"\bconfig(?:ure)?{_FLAGS} ++set{_FLAGS} ++(?P<label>[\w/@][\w./:@-]{{0,199}}+) ++(?!--)"
)
_MAX_SETTING_WORDS = 10
# Quoted text, also as JSON spells it inside a JSON string.
_QUOTED = r"""b?(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|\\"(?:[^"\\\n]|\\[^"])*+\\")"""
_QUOTE = r"""\\?["']"""
_GAP = r"(?:\s|\\n){0,200}+"
_NAME = r"[A-Za-z_/:][\w./: -]{0,99}+"
_LABEL = (
    rf"(?<![\w-])(?i:(?:parameter_?)?(?:name|key)|header|field|label)(?:{_QUOTE})? ?[:=] ?"
    rf"(?:{_QUOTE}(?P<label>{_NAME}){_QUOTE}|(?P<word>[A-Za-z_][\w.-]{{0,99}}+))"
)
_VALUE_IS = rf"(?<![\w-])(?i:(?:parameter_?)?value)(?:{_QUOTE})? ?[:=] ?"
_BARE = r"(?!null\b|None\b)(?:(?i:bearer|basic) )?[^\s,\"'\\)}\]]++"
# One other short field, such as `type`, may stand between a label and its value.
_BETWEEN = (
    rf",?{_GAP}(?:(?:{_QUOTE})?(?i:type|description|secure|enabled|ref)(?:{_QUOTE})? ?[:=] ?"
    rf"(?:{_QUOTED}|\w++),?{_GAP})?(?:{_QUOTE})?"
)
_OBJECTS = [
    re.compile(rf"{_LABEL}{_BETWEEN}{_VALUE_IS}(?P<value>{_QUOTED}|{_BARE})"),
    re.compile(rf"{_VALUE_IS}(?P<value>{_QUOTED}|[\w.~+/-]++=*+){_BETWEEN}{_LABEL}"),
]
_TARGET = rf"(?P<key>{'|'.join(_TYPED_INTO)})(?:{_QUOTE})? ?[:=] ?(?P<target>{_QUOTED})"
_TYPED = rf"(?<![\w-])(?:value|text)(?:{_QUOTE})? ?[:=] ?(?P<value>{_QUOTED})"
_TYPINGS = [re.compile(f"{_TARGET}{_BETWEEN}{_TYPED}"), re.compile(f"{_TYPED}{_BETWEEN}{_TARGET}")]
_LIST = re.compile(rf"[\[(]{_GAP}{_QUOTED}(?:,{_GAP}{_QUOTED})++(?P<end>{_GAP}[\])])?")
_ITEM = re.compile(rf"(?P<value>{_QUOTED})")
_OPTION_IN_TEXT = re.compile(
    rf"(?<![\w-])(--?[A-Za-z][\w.-]{{0,99}}+)(?:=|[ \t]++|{_QUOTE},{_GAP})"
)
_ARGUMENT = re.compile(rf"(?P<value>{_QUOTED}|[^\s\"'\\]++)")
_ELEMENT = re.compile(
    r"<(?:[\w.-]{1,99}+:)?(?P<label>[A-Za-z_][\w.-]{0,99}+)(?:\s[^<>]{0,500}+(?<!/))?>"
    r"(?P<value><!\[CDATA\[[^\n]{1,2000}?\]\]>|\s*+[^<]++)</(?:[\w.-]{1,99}+:)?(?P=label)>"
)
_INSIDE = re.compile(r"""b?(\\?["'])(.*)\1""", re.S)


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
        depth += 1 if found[1] else -1 if found[2] else 0
        if not depth:
            return found.end()
    return len(text)


def labels_in(value: Any) -> list[tuple[Any, str]]:
    """Each key of a dict or position in a list whose item has a label, with that label."""
    if isinstance(value, dict):
        return _dict_labels(value)
    return _list_labels(value) if isinstance(value, list | tuple) else []


def _dict_labels(fields: dict[Any, Any]) -> list[tuple[Any, str]]:
    found = []
    for value_key, label_key in _paired_keys(tuple(fields)):
        labels = ["cookie"] if label_key is None else _labels_under(label_key, fields[label_key])
        found += [(value_key, label) for label in labels]
    return found


@lru_cache(maxsize=2048)
def _paired_keys(keys: tuple[Any, ...]) -> tuple[tuple[str, str | None], ...]:
    """Such as `value` with `name`, or `ParameterValue` with `ParameterKey`. None is a cookie's."""
    spelt = {key.lower(): key for key in keys if isinstance(key, str) and len(key) < 200}
    pairs: list[tuple[str, str | None]] = []
    for lowered, key in spelt.items():
        if found := _VALUE_KEY.fullmatch(lowered):
            labels = (found[1] + name for name in (*_LABEL_KEYS, *_TARGET_KEYS))
            pairs += [(key, spelt[label]) for label in labels if label in spelt]
    if "text" in spelt:
        pairs += [(spelt["text"], spelt[label]) for label in _TYPED_INTO if label in spelt]
    if "value" in spelt and "name" in spelt and not _COOKIE_KEYS.isdisjoint(spelt):
        pairs.append((spelt["value"], None))
    return tuple(pairs)


def _labels_under(key: str, name: Any) -> list[str]:
    """The labels that a key gives: a name is one, and so is each word of a selector."""
    if isinstance(name, str) and key.lower().endswith(_TARGET_KEYS):
        words = (_WIDGET.sub("", word) for word in _TARGET_WORD.findall(name[:500]))
        return list(filter(None, words))
    return [label] if (label := _label(name)) else []


def _list_labels(items: Sequence[Any]) -> list[tuple[Any, str]]:
    return [*_pair_labels(items), *_option_labels(items), *_setting_labels(items)]


def _pair_labels(items: Sequence[Any]) -> list[tuple[Any, str]]:
    """Of one pair, or of headers whose names and values take turns, as in Node's `rawHeaders`."""
    pairs = []
    for at in range(1, len(items), 2):
        if not (label := _label(items[at - 1])):
            return []
        if not _FIELD_NAME.fullmatch(_text(items[at])):
            pairs.append((at, label))
    if len(items) == 2 or any(_is_header(label, _text(items[at])) for at, label in pairs):
        return pairs
    return []


def _is_header(name: str, value: str) -> bool:
    if shape := _CREDENTIAL_HEADERS.get(name.lower()):
        return value == MASK or bool(shape.match(value))
    return bool(_HEADER.fullmatch(name))


def _setting_labels(items: Sequence[Any]) -> list[tuple[Any, str]]:
    """Of a command such as `aws configure set NAME VALUE`, given as a list of its words."""
    if "set" not in items:
        return []
    labels = []
    for at in range(1, len(items)):
        before = " ".join(map(_text, items[max(at - _MAX_SETTING_WORDS, 0) : at]))
        for found in _SETTING.finditer(f"{before} {_text(items[at])}"):
            if found.end("label") == len(before):
                labels.append((at, found["label"]))
    return labels


def _option_labels(items: Sequence[Any]) -> list[tuple[Any, str]]:
    return [
        (at, label)
        for at, option in enumerate(items[:-1], 1)
        if type(option) is str and option[:1] == "-" and (label := _option(option, items[at]))
    ]


def _text(item: Any) -> str:
    """The start of a string, or of bytes as in ASGI's headers."""
    if isinstance(item, bytes):
        return item[:300].decode("latin-1")
    return item[:300] if isinstance(item, str) else ""


def _label(item: Any) -> str:
    name = _text(item)
    return name if _IDENTIFIER.fullmatch(name) or _FORM_LABEL.fullmatch(name) else ""


def _option(option: str, argument: Any) -> str:
    """The label that a command's option gives to the argument after it."""
    if option in _CURL_OPTIONS:
        label, shape = _CURL_OPTIONS[option]
        return label if isinstance(argument, str) and shape.fullmatch(argument) else ""
    found = _OPTION.fullmatch(option)
    is_option = isinstance(argument, str) and argument.startswith("--")
    return "" if not found or is_option or _TAKES_NO_SECRET.search(found[1]) else found[1]


def labelled_secrets(text: str, is_secret: Callable[[str], bool]) -> Iterator[Span]:
    """Labelled values in JSON, YAML or a `repr`, whose label names a secret."""
    yield from _listed_secrets(text, (0, len(text)), is_secret)
    if "alue" in text or "ALUE" in text:
        for found in chain.from_iterable(pattern.finditer(text) for pattern in _OBJECTS):
            label = _label(found["label"] or found["word"])
            if label and is_secret(label):
                yield from _unquoted(found)
    if any(key in text for key in _TYPED_INTO):
        for found in chain.from_iterable(pattern.finditer(text) for pattern in _TYPINGS):
            if any(map(is_secret, _labels_under(found["key"], _inside(found["target"])))):
                yield from _unquoted(found)


def _listed_secrets(text: str, within: Span, is_secret: Callable[[str], bool]) -> Iterator[Span]:
    """The secrets in a list of quoted texts, which has the labels that it would as a value."""
    for found in _LIST.finditer(text, *within):
        items = list(_ITEM.finditer(text, *found.span()))
        texts = [_inside(item[0]) for item in items]
        # One that goes on with something else, or was cut short, is no pair.
        for at, label in _list_labels(texts if found["end"] else [*texts, None]):
            if at < len(items) and is_secret(label):
                yield from _unquoted(items[at])
        for inside in chain.from_iterable(map(_unquoted, items)):
            yield from _listed_secrets(text, inside, is_secret)


def setting_secrets(text: str, is_secret: Callable[[str], bool]) -> Iterator[Span]:
    """The value in a command line such as `aws configure set NAME VALUE`."""
    for found in _SETTING.finditer(text):
        if is_secret(found["label"]) and (argument := _ARGUMENT.match(text, found.end())):
            yield from _unquoted(argument)


def element_secrets(text: str, is_secret: Callable[[str], bool]) -> Iterator[Span]:
    """The text of XML elements such as `<Password>`."""
    return (found.span("value") for found in _ELEMENT.finditer(text) if is_secret(found["label"]))


def option_secrets(text: str, is_secret: Callable[[str], bool]) -> Iterator[Span]:
    """The arguments of options such as `--password`, in a command line or a list's `repr`."""
    place = 0
    for found in _OPTION_IN_TEXT.finditer(text):
        option = found[1]
        if found.start() < place or not (option in _CURL_OPTIONS or is_secret(option.lstrip("-"))):
            continue
        if argument := _ARGUMENT.match(text, found.end()):
            for start, end in _unquoted(argument):
                if (label := _option(option, text[start:end])) and is_secret(label):
                    yield start, end
            if not argument[0].lstrip("\\\"'").startswith("--") or "=" in found[0]:
                place = argument.end()


def _inside(quoted: str) -> str:
    return found[2] if (found := _INSIDE.fullmatch(quoted)) else quoted


def _unquoted(found: re.Match[str]) -> Iterator[Span]:
    start, end = found.span("value")
    if inside := _INSIDE.fullmatch(found.string, start, end):
        start, end = inside.span(2)
    if start < end:
        yield start, end
