"""Taking rows from a saver's calls, where a row that is already held often wins."""

from collections.abc import Collection, Sequence

from timetravel.models import Source

from .changes import Offer as Offer
from .tails import Tails
from .writer import Written, write_offers


def merge_rows(
    source: Source,
    offers: Sequence[Offer],
    *,
    whole: Collection[str] | None = None,
    tails: Tails | None = None,
) -> Written:
    """Apply offers in order, in one transaction. A task's path, once known, is kept."""
    whole = {row.thread_id for row, _ in offers} if whole is None else whole
    return write_offers(source, offers, whole=whole, merging=True, tails=tails)
