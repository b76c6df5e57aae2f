"""A model's Markdown as HTML that can run nothing and fetch nothing."""

import re
from collections.abc import Sequence
from typing import Any

from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token

from timetravel.formats.values import MASK
from timetravel.web.markup import visible

_SAFE_LINK = re.compile(r"https?://[^\s/]|mailto:", re.IGNORECASE)
_LINK = '<a href="{0}" title="{0}" target="_blank" rel="noopener noreferrer nofollow">'


def is_safe_link(url: str) -> bool:
    """Relative links are refused too: they would lead into this dashboard."""
    return bool(_SAFE_LINK.match(url))


def outside_link(url: str) -> SafeString:
    shown = url if len(url) <= 80 else url[:79] + "…"
    return format_html(_LINK + "{1}</a>", visible(url), visible(shown))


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


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return is_safe_link(url)


_parser = _Parser("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
# A link's definition is not displayed, so a message could hide words in one.
_parser.disable("reference")


def render(text: str) -> SafeString:
    """An entity can spell a hidden character, so those are exposed afterwards as well."""
    # A mask's stars are not emphasis. Their stand-in is a character that `visible` removes.
    html = _parser.render(visible(text).replace(MASK, "\ufeff")).replace("\ufeff", MASK)
    return mark_safe(visible(html))
