"""Stored data as safe HTML: decoded values, their differences, and a model's Markdown.

All stored text passes through `visible`. Markdown can run nothing and fetch nothing.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token

from timetravel.formats import channels
from timetravel.formats.chat import Block, fields_of, replies_of, requests_of, said_in
from timetravel.formats.diffs import Change
from timetravel.formats.english import counted, size
from timetravel.formats.messages import Message, as_message, is_conversation
from timetravel.formats.secrets import labels_in
from timetravel.formats.values import MASK, Typed, Unreadable, one_line, plain_keys, same
from timetravel.formats.workspace import AgentFile, read_file, read_todos

# Control and direction characters, with which an amount could be made to read as another.
_HIDDEN = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
)
_ROLES = {"ai": "AI", "human": "Human", "system": "System", "tool": "Tool", "remove": "Removal"}
_MAX_DEPTH = 24
_CONTEXT_CHARS = 160
# The kinds of block that are named, and not written out.
ATTACHMENTS = ("image", "file", "source")
_LABELS = {
    "refusal": ("part-refusal", "Refused"),
    "transcript": ("part-transcript", "Spoken"),
    "document": ("part-document", "Document"),
}
_MAX_IMAGE_CHARS = 700_000
# Not SVG, which is a document.
_EMBEDDED = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")
_TODO_LOOKS = {"completed": "done", "in_progress": "running"}
_SHORT_FILE = 12  # lines

_SAFE_LINK = re.compile(r"https?://[^\s/]|mailto:", re.IGNORECASE)
_LINK = '<a href="{0}" title="{0}" target="_blank" rel="noopener noreferrer nofollow">'


def visible(text: str) -> str:
    """The text with its control and direction characters spelt out."""
    return _HIDDEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def render(text: str) -> SafeString:
    """Markdown as HTML. An entity can spell a hidden character, so `visible` runs twice."""
    # A mask's stars are not emphasis. Their stand-in is a character that `visible` removes.
    html = _parser.render(visible(text).replace(MASK, "\ufeff")).replace("\ufeff", MASK)
    return mark_safe(visible(html))


def is_safe_link(url: str) -> bool:
    """Whether it is a web or mail address. A relative one would lead into this dashboard."""
    return bool(_SAFE_LINK.match(url))


def outside_link(url: str) -> SafeString:
    shown = url if len(url) <= 80 else url[:79] + "…"
    return format_html(_LINK + "{1}</a>", visible(url), visible(shown))


def attachment(block: Block) -> SafeString:
    """An image that a message embeds, or else the name and place of what it refers to."""
    url, name, label = block.url, visible(block.text[:120]), block.kind.capitalize()
    if block.kind == "image" and len(url) <= _MAX_IMAGE_CHARS and _EMBEDDED.fullmatch(url):
        return format_html('<img src="{}" alt="An image that was sent in this message">', url)
    where: str
    if is_safe_link(url) and len(url) <= 4000:
        lack, where = "not loaded", outside_link(url)
    elif url.startswith("data:"):
        lack, where = "not shown", f"about {size(len(url) * 3 // 4)}"
    else:
        lack, where = "not loaded", visible(url[:120])
    label = label if block.kind == "source" else f"{label}, {lack}"
    return format_html('<span class="attachment"><b>{}</b> {} {}</span>', label, name, where)


def labelled(block: Block, words: SafeString) -> SafeString:
    """A block's words, under what tells them from the speaker's own text."""
    if block.kind == "reasoning":
        folded = '<details class="reasoning"><summary>Reasoning</summary>{}</details>'
        return format_html(folded, words if block.text else "The provider did not disclose it.")
    if block.kind not in _LABELS:
        return words
    form = '<div class="{}"><b>{}</b> {}{}</div>'
    return format_html(form, *_LABELS[block.kind], visible(block.title[:120]), words)


def abridged(change: Change) -> Change:
    """A change without the bulk of its lists, which is not shown and so need not be masked.

    A list with labels stays whole, since they decide what is masked. So does a to-do list.
    """
    if not change.parts or read_todos(change.after):
        return change
    sides = change.before, change.after
    before, after = (s[:1] if isinstance(s, list) and not labels_in(s) else s for s in sides)
    return replace(change, before=before, after=after, parts=list(map(abridged, change.parts)))


class Markup:
    """Renders values and changes within a budget, and says wherever that left something out."""

    def __init__(
        self, *, everything: bool = False, more_url: str = "", field_url: str = ""
    ) -> None:
        """With `field_url`, the name of each top-level field links there."""
        self._field_url = field_url
        scale = 1000 if everything else 1
        self._items, self._chars, self._budget = 50 * scale, 4000 * scale, 2000 * scale
        self._more_url = "" if everything else more_url

    def value(self, value: Any) -> SafeString:
        return mark_safe(self._value(value, 0))

    def changes(self, changes: list[Change]) -> SafeString:
        return mark_safe(self._changes(changes, 0))

    def _name(self, name: str, depth: int) -> str:
        if not depth and name == channels.SAVED:
            return "saved for the next call"
        if depth or not self._field_url:
            return _text(name[:200])
        url = escape(f"{self._field_url}&field={quote(name, errors='replace')}")
        link = f'class="quiet" href="{url}" hx-get="{url}" title="Who set this?"'
        return f"<a {link}>{_text(name[:200])}</a>"

    def _cut(self, what: str) -> str:
        link = f' <a href="{escape(self._more_url)}">Show all</a>' if self._more_url else ""
        return _tag("span", "cut", f"{what} not shown.{link}")

    def _left_out(self, count: int, what: str) -> str:
        return self._cut(f"{count:,} {what}") if count > 0 else ""

    def _value(self, value: Any, depth: int) -> str:
        self._budget -= 1
        if isinstance(value, Unreadable):
            return _tag("span", "unreadable", f"Unreadable: {_text(value.reason)}")
        if isinstance(value, str):
            return self._string(value)
        if isinstance(value, bytes):
            digits = value[:48].hex(" ") + ("…" if len(value) > 48 else "")
            return self._typed(f"{len(value):,} bytes", _tag("code", "v", digits))
        if not isinstance(value, Typed | dict | list):
            kind = "literal" if value is None or isinstance(value, bool) else "number"
            return _tag("span", f"v {kind}", _text(json.dumps(value, default=str)))
        if depth > _MAX_DEPTH or self._budget < 0:
            return _tag("code", "v", _text(one_line(value))) + self._cut("The rest is")
        if message := as_message(value):
            return self._message(message, depth)
        if file := read_file(value):
            return self._file(file)
        if todos := read_todos(value):
            return self._todos(todos)
        if isinstance(value, Typed):
            inner = value.shown
            if isinstance(inner, str) and len(inner) < 200:
                return self._typed(value.name, _tag("span", "v typed", _text(inner)), value.label)
            return self._typed(value.name, self._value(inner, depth + 1), value.label)
        if isinstance(value, dict):
            return self._record(value, depth) if value else _tag("span", "v literal", "{}")
        return self._list(value, depth) if value else _tag("span", "v literal", "[]")

    def _typed(self, name: str, html: str, title: str = "") -> str:
        label = f'<span class="type" title="{_text(title or name)}">{_text(name[:80])}</span>'
        return f"{label} {html}" if html.startswith(("<dl", "<ol")) else f"{html} {label}"

    def _string(self, text: str, css: str = "") -> str:
        css = css or ("v string" if len(text) <= 80 and "\n" not in text else "prose")
        html = _tag("span", css, _text(text[: self._chars]))
        return html + self._left_out(len(text) - self._chars, "more characters")

    def _record(self, fields: dict[Any, Any], depth: int) -> str:
        pairs = list(zip(plain_keys(fields), fields.values(), strict=True))
        shown = pairs[: self._items * 2]
        rows = ((self._name(name, depth), self._value(item, depth + 1)) for name, item in shown)
        return _rows(rows) + self._left_out(len(pairs) - len(shown), "more fields")

    def _list(self, items: list[Any], depth: int) -> str:
        extra = max(0, len(items) - self._items)
        if is_conversation(items):
            newest = "".join(self._value(item, depth + 1) for item in items[extra:])
            return _tag("div", "conversation", self._left_out(extra, "earlier messages") + newest)
        shown = items[: self._items]
        cells = [self._value(item, depth + 1) for item in shown]
        cut = self._left_out(extra, "more items")
        scalars = all(not isinstance(item, Typed | dict | list) for item in shown)
        if scalars and all(len(str(item)) <= 24 for item in shown):
            return _tag("span", "inline-list", ", ".join(cells)) + cut
        return f'<ol class="items" start="0"><li>{"</li><li>".join(cells)}</li></ol>{cut}'

    def _file(self, file: AgentFile) -> str:
        lines = len(file.text.splitlines())
        facts = [counted(lines, "line"), size(len(file.text.encode(errors="replace")))]
        if file.binary:
            facts = [f"binary, about {size(len(file.text) * 3 // 4)}"]
        facts += [f"written {file.written}"] if file.written else []
        opened = " open" if lines <= _SHORT_FILE and not file.binary else ""
        text = self._string(file.text, "prose file-text")
        return f"<details{opened}><summary>{_text(' · '.join(facts))}</summary>{text}</details>"

    def _todos(self, todos: dict[str, str], before: dict[str, str] | None = None) -> str:
        """A to-do list. Given the list `before`, it says what has become of each item."""
        rows, every = [], list((todos | (before or {})).keys())
        for task in every[: self._items]:
            status = todos.get(task, "removed")
            was = status if before is None or task not in todos else before.get(task)
            note = "" if was == status else f"was {was}" if was else "new"
            mark = _tag("span", f"status {_TODO_LOOKS.get(status, '')}", _status_words(status))
            small = f" <small>{_status_words(note)}</small>" if note else ""
            rows.append(f"<li>{mark} <span>{self._string(task, 'prose')}{small}</span></li>")
        cut = self._left_out(len(every) - len(rows), "more items")
        return _tag("ul", "todos", "".join(rows)) + cut

    def _block(self, block: Block, depth: int) -> str:
        if block.kind in ATTACHMENTS:
            return _tag("div", "part", attachment(block))
        if block.kind == "data":
            return self._value(block.data, depth + 1)
        words = _tag("div", "part", self._string(block.text, "prose"))
        return labelled(block, mark_safe(words))

    def _message(self, message: Message, depth: int) -> str:
        content, fields = message.content, message.fields
        name = fields.get("name") if isinstance(fields.get("name"), str) else None
        head = _text(_ROLES.get(message.role, message.role)) + (f" · {_text(name)}" if name else "")
        blocks = said_in(message)
        body = "".join(self._block(block, depth) for block in blocks[: self._items])
        body += self._left_out(len(blocks) - self._items, "more parts")
        if isinstance(content, list):  # which may have calls and results that no field lists
            listed = [fields_of(call).get("id") for call in message.tool_calls]
            for request in [r for r in requests_of(message) if r.id not in listed][: self._items]:
                title = f"Calls <code>{_text(request.name)}</code>"
                body += _tag("div", "call", title + self._value(request.arguments, depth + 1))
            for reply in replies_of(message)[: self._items] if message.role != "tool" else ():
                body += _tag("div", "call", "Result " + self._value(reply.content, depth + 1))
        for call in message.tool_calls[: self._items]:
            named = isinstance(call, dict) and "name" in call and "args" in call
            title = f"Calls <code>{_text(str(call['name']))}</code>" if named else "Calls"
            arguments = self._value(call["args"] if named else call, depth + 1)
            body += _tag("div", "call", title + arguments)
        shown = ("type", "role", "name", *([] if isinstance(content, list) else ["content"]))
        rest = {key: item for key, item in fields.items() if key not in shown and item}
        if rest:
            opened = " open" if message.role == "remove" else ""
            details = self._record(rest, depth)
            body += f"<details{opened}><summary>Details</summary>{details}</details>"
        css = message.role if message.role in _ROLES else "other"
        return _tag("div", f"message {css}", _tag("div", "role", head) + body)

    def _changes(self, changes: list[Change], depth: int, in_list: bool = False) -> str:
        shown = changes[: self._items * 2]
        rows = []
        for change in shown:
            message = as_message(change.after) if in_list and change.kind == "changed" else None
            role = f" {_ROLES.get(message.role, message.role)}" if message else ""
            name = f"[{change.name}]{role}" if in_list else change.name
            note = _tag("span", "cut", "A masked part changed too.") if change.behind_masks else ""
            rows.append((self._name(name, depth), self._change(change, depth) + note))
        cut = self._left_out(len(changes) - len(shown), "more changes")
        return _rows(rows, "record changes") + cut

    def _change(self, change: Change, depth: int) -> str:
        if change.parts and (todos := read_todos(change.after)):
            before = read_todos(change.before)
            if before != todos and (before or not change.before):
                return self._todos(todos, before)
        if change.parts and (edit := _file_edit(change)):
            return _tag("div", "file-text", self._change(edit, depth))
        if change.parts:
            return self._changes(change.parts, depth + 1, isinstance(change.after, list))
        if change.words:
            return self._words(change)
        if change.kind != "changed":
            value = change.after if change.kind == "added" else change.before
            return _tag("div", "sides", self._side(change.kind, change.kind, value, depth))
        if same(change.before, change.after):
            note = _tag("span", "cut", "The masked value changed.")
            return f"{self._value(change.after, depth + 1)} {note}"
        was = self._side("removed", "was", change.before, depth)
        return _tag("div", "sides", was + self._side("added", "now", change.after, depth))

    def _side(self, css: str, word: str, value: Any, depth: int) -> str:
        """One side of a change, marked by a word: a minus would read as part of an amount."""
        inner = f"{_tag('span', 'sign', word)} <div>{self._value(value, depth + 1)}</div>"
        return _tag("div", f"side {css}", inner)

    def _words(self, change: Change) -> str:
        html, keep = [], _CONTEXT_CHARS * self._chars // 4000
        for mark, text in change.words[: self._items * 20]:
            if mark == "same":
                shown = text if len(text) < 3 * keep else f"{text[:keep]} […] {text[-keep:]}"
                html.append(_text(shown))
            else:
                element = "ins" if mark == "added" else "del"
                html.append(_tag(element, mark, self._string(text, "word")))
        cut = self._cut("Later changes are") if len(html) < len(change.words) else ""
        return _tag("span", "prose", "".join(html)) + cut


def _status_words(status: str) -> str:
    return _text(status.replace("_", " "))


def _file_edit(change: Change) -> Change | None:
    """The change in a file's text, if nothing else but its times has changed."""
    parts = [part for part in change.parts if not part.name.endswith("_at")]
    is_file = read_file(change.before) and read_file(change.after)
    return parts[0] if is_file and [part.name for part in parts] == ["content"] else None


def node_path(path: str) -> str:
    """A node's path through subgraphs, as people read it."""
    names = {"__start__": "START", "__end__": "END"}
    return visible(" › ".join(names.get(part, part) for part in path.split("|")))


def code_version(code: dict[str, Any] | None) -> SafeString:
    """A version of a graph's code: its commit, and the digest of its files."""
    code, parts = code or {}, []
    if commit := code.get("commit"):
        dirty = " with uncommitted changes" if code.get("dirty") else ""
        parts.append(format_html('commit <code title="{}">{}</code>{}', commit, commit[:10], dirty))
    if digest := code.get("digest"):
        title = "A digest of the graph's source files"
        parts.append(format_html('files <code title="{}">{}</code>', title, digest[:8]))
    return mark_safe(", ".join(parts) or "not known")


def _text(text: str) -> str:
    return escape(visible(text))


def _tag(name: str, css: str, inner: str) -> str:
    return f'<{name} class="{css}">{inner}</{name}>'


def _rows(pairs: Iterable[tuple[str, str]], css: str = "record") -> str:
    return _tag("dl", css, "".join(f"<dt>{name}</dt><dd>{html}</dd>" for name, html in pairs))


class _Renderer(RendererHTML):
    def link_open(self, tokens: Sequence[Token], idx: int, *_: Any) -> str:
        return format_html(_LINK, tokens[idx].attrs["href"])

    def image(self, tokens: Sequence[Token], idx: int, *_: Any, **__: Any) -> str:
        name, link = escape(tokens[idx].content), outside_link(str(tokens[idx].attrs["src"]))
        return f'<span class="attachment"><b>Image, not loaded</b> {name} {link}</span>'

    # A message's headings are not the page's.
    def heading_open(self, *_: Any) -> str:
        return '<p class="title">'

    def heading_close(self, *_: Any) -> str:
        return "</p>"

    # The policy forbids the style attribute with which cells are aligned.
    def th_open(self, tokens: Sequence[Token], idx: int, *_: Any) -> str:
        right = "right" in str(tokens[idx].attrs.get("style"))
        return f'<{tokens[idx].tag} class="right">' if right else f"<{tokens[idx].tag}>"

    td_open = th_open


class _MarkdownParser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return is_safe_link(url)


_parser = _MarkdownParser("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
# A link's definition is not displayed, so a message could hide words in one.
_parser.disable("reference")
