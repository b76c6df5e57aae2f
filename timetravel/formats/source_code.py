"""The application's source code and defaults, made fit to store and to show."""

import re

from .masks import Masks
from .secrets import is_secret_name
from .values import MASK

MAX_CODE = 8000
_MAX_DEFAULT = 200
_NO_SECRET = ("left out", "None", "False", "0", "''", "b''", "[]", "{}", "()")
_WORD = re.compile(r"[A-Za-z_][\w-]*")
_STRING = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'""")
_PROSE = re.compile(rf"\"{{3}}[\s\S]*?\"{{3}}|'{{3}}[\s\S]*?'{{3}}|{_STRING.pattern}|#.*")
_LONG_VALUE = re.compile(r"""\b(\w+)(?:: ?\w+)? ?= ?[bfr]?("{3}|'{3})[\s\S]*?\2""")
# A string that is the name of something: a key, a subscript, or a variable of the environment.
_NAMING = re.compile(r"(?:[\w\])]\[|\b(?:get|getenv|pop)\()\Z")


def shown_code(code: str) -> str:
    """A node's source, masked and then cut to `MAX_CODE` characters."""
    code = masked_code(code)
    return code if len(code) <= MAX_CODE else f"{code[:MAX_CODE]}\n# … The rest is not shown."


def shown_default(name: str, text: str) -> str:
    """A context field's default, as `runner.fields.context_defaults` words it, masked and cut."""
    if is_secret_name(name) and text not in _NO_SECRET and not re.fullmatch(r"[\w<>]+\(\)", text):
        return MASK
    return Masks().text(text)[:_MAX_DEFAULT]


def masked_code(code: str, masks: Masks | None = None) -> str:
    """Source text without secrets, or any string on a line that names one.

    Names and calls stay, since `token = pay(order)` is just what a reader has to see.
    """

    def hide(found: re.Match[str]) -> str:
        before, after = found.string[: found.start()], found.string[found.end() :]
        is_key = after.startswith(":") and before.rstrip()[-1:] in ("", "{", ",")
        if is_key or _NAMING.search(before) or len(found[0]) == 2:
            return found[0]
        return f'"{MASK}"'

    def hide_long(found: re.Match[str]) -> str:
        return f'{found[1]} = "{MASK}"' if is_secret_name(found[1]) else found[0]

    lines, open_ended = [], False
    for line in _LONG_VALUE.sub(hide_long, code).split("\n"):
        names_secret = any(map(is_secret_name, _WORD.findall(line)))
        lines.append(_STRING.sub(hide, line) if names_secret or open_ended else line)
        open_ended = names_secret and line.rstrip().endswith(("(", "=", ",", "\\"))
    code = "\n".join(lines)
    prose = [found.span() for found in _PROSE.finditer(code)]
    for start, end in reversed((masks or Masks()).spans(code)):
        if code[start].isdigit() or any(first <= start < last for first, last in prose):
            code = f"{code[:start]}{MASK}{code[end:]}"
    return code
