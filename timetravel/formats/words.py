"""Cutting text into the words that search compares, so that both databases agree on them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

MAX_QUERY_WORDS = 32
# Postgres keeps 256 positions of a word, and Chinese has about one word a character.
PASSAGE_CHARS = 2000
_OVERLAP_CHARS = 300
_MAX_WORD_CHARS = 64

# These scripts have no spaces, so each character is a word, and a phrase is a run of them.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\uf900-\ufaff\U00020000-\U0003ffff"
)
_WORD = re.compile(rf"[^\W_{_UNSPACED}]{{1,{_MAX_WORD_CHARS}}}|(?=\w)[{_UNSPACED}]")
_ASCII_WORD = re.compile(rf"[a-z0-9]{{1,{_MAX_WORD_CHARS}}}")
_ASCII_FOLDING = bytes(code if bytes([code]).isalnum() else 32 for code in range(256)).lower()
_ALL_ALIKE = b"x" * 32 + b" " + b"x" * 223
_ACCENTS = re.compile("[\u0300-\u036f\u00ad\u200b-\u200d\ufeff]")


def _fold(text: str) -> str:
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare)


def words_of(text: str) -> list[str]:
    """Letter case, accents, character width and punctuation make no difference."""
    if not text.isascii():
        return _WORD.findall(_fold(text))
    plain = text.encode().translate(_ASCII_FOLDING)
    too_long = b"x" * (_MAX_WORD_CHARS + 1) in plain.translate(_ALL_ALIKE)
    return _ASCII_WORD.findall(plain.decode()) if too_long else plain.decode().split()


def joined_words(text: str) -> str:
    return " ".join(words_of(text))


def passages_of(text: str) -> Iterator[str]:
    """Stretches that overlap, so that a phrase which crosses a cut is whole in one of them."""
    for start in range(0, max(len(text) - _OVERLAP_CHARS, 1), PASSAGE_CHARS - _OVERLAP_CHARS):
        yield text[start : start + PASSAGE_CHARS]


def excerpt(text: str, words: list[str], width: int = 70) -> tuple[str, str, str]:
    """What comes before the phrase, the phrase as it is written there, and what follows."""
    origin: Sequence[int] = range(len(text))
    joined = text.lower()
    if not text.isascii():
        folded = [_fold(char) for char in text]
        origin = [index for index, part in enumerate(folded) for _ in part]
        joined = "".join(folded)
    pattern = r"[\W_]*".join(map(re.escape, words))
    found = re.search(rf"(?<![a-z0-9]){pattern}", joined) or re.search(pattern, joined)
    start, end = (origin[found.start()], origin[found.end() - 1] + 1) if found and words else (0, 0)
    before = ("…" if start > width else "") + text[max(0, start - width) : start]
    after = text[end : end + width] + ("…" if len(text) > end + width else "")
    return before, text[start:end], after
