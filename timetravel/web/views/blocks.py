"""A message's content blocks as HTML, within a budget of characters."""

import re

from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

from timetravel.formats.wording import counted, size
from timetravel.insights.chat import Block
from timetravel.web.markup import Markup, visible

from . import markdown

MAX_CHARS = 8000
MAX_BLOCKS = 30
MAX_IMAGE_CHARS = 700_000
# Not SVG, which is a document.
_EMBEDDED = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")


def show_blocks(blocks: list[Block], more_url: str, *, formatted: bool = False) -> SafeString:
    """Only what a model wrote is `formatted`: a person's asterisks are meant as typed."""
    html, left, hidden = [], MAX_CHARS, 0
    for block in blocks[:MAX_BLOCKS]:
        if block.kind in ("image", "file"):
            html.append(_attachment(block))
        elif block.kind == "data":
            html.append(format_html("<div>{}</div>", Markup(more_url=more_url).value(block.data)))
        else:
            text = block.text[:left]
            left, hidden = left - len(text), hidden + len(block.text) - len(text)
            if text or not block.text:
                html.append(_words(block.kind, text, formatted))
    for count, noun in ((hidden, "more character"), (len(blocks[MAX_BLOCKS:]), "more part")):
        if count:
            cut = '<span class="cut">{} not shown. <a href="{}">Show more</a></span>'
            html.append(format_html(cut, counted(count, noun), more_url))
    return mark_safe("".join(html))


def _words(kind: str, text: str, formatted: bool) -> SafeString:
    if formatted:
        html = format_html('<div class="markdown">{}</div>', markdown.render(text))
    else:
        html = format_html('<div class="prose">{}</div>', visible(text))
    if kind != "reasoning":
        return html
    folded = '<details class="reasoning"><summary>Reasoning</summary>{}</details>'
    return format_html(folded, html if text else "The provider did not disclose it.")


def _attachment(block: Block) -> SafeString:
    url, name, label = block.url, visible(block.text[:120]), block.kind.capitalize()
    if block.kind == "image" and len(url) <= MAX_IMAGE_CHARS and _EMBEDDED.fullmatch(url):
        return format_html('<img src="{}" alt="An image that was sent in this message">', url)
    where: str
    if markdown.is_safe_link(url) and len(url) <= 4000:
        label, where = f"{label}, not loaded", markdown.outside_link(url)
    elif url.startswith("data:"):
        label, where = f"{label}, not shown", f"about {size(len(url) * 3 // 4)}"
    else:
        label, where = f"{label}, not loaded", visible(url[:120])
    return format_html('<span class="attachment"><b>{}</b> {} {}</span>', label, name, where)
