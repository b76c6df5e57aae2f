"""Labels: names that stand beside a value, rather than being its key.

    {"name": "API_KEY", "value": "…"}    ["Authorization", "…"]    ["psql", "--password", "…"]

This finds them in values and in text. Whether a label names a secret is for the masks to say.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from .secrets import Span

_LABEL_KEYS = ("name", "key", "header", "field", "label", "param", "parameter", "variable", "k")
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


def labels_in(value: Any) -> list[tuple[Any, str]]:
    """Each key of a dict or position in a list whose item has a label, with that label."""
    if isinstance(value, dict):
        return _dict_labels(value)
    return _list_labels(value) if isinstance(value, list | tuple) else []


def _dict_labels(fields: dict[Any, Any]) -> list[tuple[Any, str]]:
    found = []
    for value_key, label_key in _paired_keys(tuple(fields)):
        label = "cookie" if label_key is None else _label(fields[label_key])
        if label:
            found.append((value_key, label))
    return found


@lru_cache(maxsize=2048)
def _paired_keys(keys: tuple[Any, ...]) -> tuple[tuple[str, str | None], ...]:
    """Such as `value` with `name`, or `ParameterValue` with `ParameterKey`. None is a cookie's."""
    spelt = {key.lower(): key for key in keys if isinstance(key, str) and len(key) < 200}
    pairs: list[tuple[str, str | None]] = []
    for lowered, key in spelt.items():
        if found := _VALUE_KEY.fullmatch(lowered):
            labels = (found[1] + name for name in _LABEL_KEYS)
            pairs += [(key, spelt[label]) for label in labels if label in spelt]
    if "value" in spelt and "name" in spelt and not _COOKIE_KEYS.isdisjoint(spelt):
        pairs.append((spelt["value"], None))
    return tuple(pairs)


def _list_labels(items: Sequence[Any]) -> list[tuple[Any, str]]:
    if len(items) == 2 and (label := _label(items[0])):
        return [(1, label)]
    return [
        (at, label)
        for at, option in enumerate(items[:-1], 1)
        if type(option) is str and option[:1] == "-" and (label := _option(option, items[at]))
    ]


def _label(name: Any) -> str:
    if isinstance(name, bytes):  # as in ASGI's headers
        name = name[:300].decode("latin-1")
    if isinstance(name, str) and (_IDENTIFIER.fullmatch(name) or _FORM_LABEL.fullmatch(name)):
        return name
    return ""


def _option(option: str, argument: Any) -> str:
    """The label that a command's option gives to the argument after it."""
    if option in _CURL_OPTIONS:
        label, shape = _CURL_OPTIONS[option]
        return label if isinstance(argument, str) and shape.fullmatch(argument) else ""
    found = _OPTION.fullmatch(option)
    is_option = isinstance(argument, str) and argument.startswith("--")
    return "" if not found or is_option or _TAKES_NO_SECRET.search(found[1]) else found[1]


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
    rf",?{_GAP}(?:(?:{_QUOTE})?(?i:type|description|secure|enabled)(?:{_QUOTE})? ?[:=] ?"
    rf"(?:{_QUOTED}|\w++),?{_GAP})?(?:{_QUOTE})?"
)
_OBJECTS = [
    re.compile(rf"{_LABEL}{_BETWEEN}{_VALUE_IS}(?P<value>{_QUOTED}|{_BARE})"),
    re.compile(rf"{_VALUE_IS}(?P<value>{_QUOTED}|[\w.~+/-]++=*+){_BETWEEN}{_LABEL}"),
]
_PAIR = re.compile(
    rf"[\[(]{_GAP}b?{_QUOTE}(?P<label>{_NAME}){_QUOTE},{_GAP}(?P<value>{_QUOTED}){_GAP}[\])]"
)
_OPTION_IN_TEXT = re.compile(
    rf"(?<![\w-])(--?[A-Za-z][\w.-]{{0,99}}+)(?:=|[ \t]++|{_QUOTE},{_GAP})"
)
_ARGUMENT = re.compile(rf"(?P<value>{_QUOTED}|[^\s\"'\\]++)")
_ELEMENT = re.compile(
    r"<(?:[\w.-]{1,99}+:)?(?P<label>[A-Za-z_][\w.-]{0,99}+)(?:\s[^<>]{0,500}+(?<!/))?>"
    r"(?P<value><!\[CDATA\[[^\n]{1,2000}?\]\]>|\s*+[^<]++)</(?:[\w.-]{1,99}+:)?(?P=label)>"
)
_INSIDE = re.compile(r"""b?(\\?["'])(.*)\1""", re.S)


def labelled_secrets(text: str, is_secret: Callable[[str], bool]) -> Iterator[Span]:
    """Labelled values in JSON, YAML or a `repr`, whose label names a secret."""
    patterns = [_PAIR, *_OBJECTS] if "alue" in text or "ALUE" in text else [_PAIR]
    for pattern in patterns:
        for found in pattern.finditer(text):
            label = _label(found["label"] or found["word"])
            if label and is_secret(label):
                yield from _unquoted(found)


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


def _unquoted(found: re.Match[str]) -> Iterator[Span]:
    start, end = found.span("value")
    if inside := _INSIDE.fullmatch(found.string, start, end):
        start, end = inside.span(2)
    if start < end:
        yield start, end
