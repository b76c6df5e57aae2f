"""Hiding secrets and personal data in whatever is shown, sent or indexed.

Without a source, the rules of every source apply, so that forgetting it hides more, never less.
"""

from functools import lru_cache
from typing import Any

from timetravel.conf import MaskRules
from timetravel.formats.masks import Masks, restore
from timetravel.formats.values import MASK, plain
from timetravel.models import Source

from .safeguards import in_force

Rules = tuple[tuple[str, ...], ...]


def masked(value: Any, source: Source | None = None) -> Any:
    """A decoded value, plain JSON or a list of `Change`s, fit to show or send.

    Mask before cutting a value short, and take differences before masking.
    """
    return masks_for(source).value(value)


def masked_field(name: str, value: Any, source: Source | None = None) -> Any:
    """One field's value, which its name alone may hide."""
    return masks_for(source).value(value, (name,))


def masked_text(text: str, source: Source | None = None) -> str:
    return masks_for(source).text(text)


def restore_masked(new: Any, old: Any, source: Source | None = None) -> Any:
    """The edited plain value, with what is stored in `old` in place of each mask.

    Raises `Invalid` where it cannot be told what a mask stands for. The result holds secrets, so
    it is masked again to be shown. Only a `SecretStr` keeps its mask, since as plain text nothing
    would mark it as a secret: the runner puts the object back, or refuses.
    """
    return restore(new, plain(old), masks_for(source))


def masks_for(source: Source | None) -> Masks:
    return _compiled(rules_for(source))


def rules_for(source: Source | None) -> Rules:
    config = in_force().masking
    tables: list[MaskRules] = [config]
    if source is None:
        tables += config.sources.values()
    elif config.sources and (own := config.sources.get((source.origin or source).name)):
        tables.append(own)
    return (
        tuple(path for table in tables for path in table.fields),
        tuple(pattern for table in tables for pattern in table.patterns),
        tuple(path for table in (tables if source else [config]) for path in table.readable),
    )


@lru_cache(maxsize=256)
def _compiled(rules: Rules) -> Masks:
    return Masks(*rules)


def mask_urls(text: str) -> str:
    """Mask the usual secrets in a text, whatever is configured."""
    return _compiled(()).text(text)


def mask_labelled(value: Any) -> Any:
    """A dict or list without the items that a usual secret's label hides. It looks no deeper."""
    if not (hidden := _compiled(()).labelled(value)):
        return value
    if isinstance(value, dict):
        return value | dict.fromkeys(hidden, MASK)
    return [MASK if at in hidden else item for at, item in enumerate(value)]
