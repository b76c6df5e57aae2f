"""The errors that stop a thread now, as the tags by which other threads with them are found."""

from timetravel.access.masking import masked_text
from timetravel.executor.position import Position
from timetravel.formats.texts import error_signature
from timetravel.models import Tag


def errors_at_head(position: Position) -> list[int]:
    source = position.thread.source
    errors = [masked_text(task.error or "", source) for _, task in position.standing.failures]
    return [Tag.digest_of(Tag.Kind.ERROR, "", error_signature(error)) for error in errors]
