"""What an engineer is asked about a graph, once: its nodes and its context."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from timetravel.errors import Invalid
from timetravel.formats.masks import Masks
from timetravel.formats.secrets import is_secret_name
from timetravel.formats.values import MASK

# The `field` of a refusal that setting the graph up would cure. Pages link to the set-up for it.
SETUP = "setup"

# What an experiment does with a node. A `builtin` one is LangChain's own, and runs unasked.
NodeClass = Literal["safe", "guarded", "builtin", "unclassified"]

_WORD = re.compile(r"[A-Za-z_][\w-]*")
_STRING = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'""")
_PROSE = re.compile(rf"\"{{3}}[\s\S]*?\"{{3}}|'{{3}}[\s\S]*?'{{3}}|{_STRING.pattern}|#.*")
_LONG_VALUE = re.compile(r"""\b(\w+)(?:: ?\w+)? ?= ?[bfr]?("{3}|'{3})[\s\S]*?\2""")
# A string that is the name of something: a key, a subscript, or a variable of the environment.
_NAMING = re.compile(r"(?:[\w\])]\[|\b(?:get|getenv|pop)\()\Z")


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """A node or an `@task`: what its code says about it, and that code, with secrets masked."""

    marked: NodeClass = "unclassified"
    code: str = ""


class ContextRefused(Invalid):
    """A run's context lacks something. `unsure` are the fields whose defaults might do."""

    def __init__(self, message: str, unsure: list[str]) -> None:
        super().__init__(message, field=SETUP)
        self.unsure = unsure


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


def require_context(
    fields: Mapping[str, bool], supplied: Collection[str], defaults: Collection[str]
) -> None:
    """Raise `ContextRefused` unless a run may start with only the `supplied` fields.

    `fields` says of each field whether it is required. `defaults` are those that may be left out.
    """
    absent = [name for name in fields if name not in supplied]
    unsure = [name for name in absent if not fields[name] and name not in defaults]
    if missing := [name for name in absent if fields[name]]:
        raise ContextRefused(
            f"The graph needs {', '.join(missing)} in its context, which checkpoints do not keep. "
            "An engineer has to supply it from a context hook.",
            unsure,
        )
    if unsure:
        raise ContextRefused(
            f"Checkpoints do not keep what the application passed for {', '.join(unsure)} in the "
            "graph's context, and the default may be wrong. An engineer can supply it from a "
            "context hook, or say once in the graph's set-up that the default is right.",
            unsure,
        )
