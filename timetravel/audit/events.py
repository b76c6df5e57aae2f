from django.db import models


class Event(models.TextChoices):
    """The trail's whole vocabulary. A label reads on from the actor's name."""

    REVIEW_DECIDED = "review.decided", "decided a review"
    RUN_STARTED = "run.started", "started a run"
    RUN_ENDED = "run.ended", "ended a run"
    RUN_CANCELLED = "run.cancel_requested", "asked to cancel a run"
    RUN_SETTLED = "run.settled", "settled a run"
    GRAPH_CHOSEN = "thread.graph_chosen", "chose a thread's graph"
    NOTE_ADDED = "thread.note_added", "added a note"
    COMPLAINT_MARKED = "thread.complaint_marked", "marked a complaint"
    THREAD_ERASED = "thread.erased", "erased a thread"
    THREAD_PRUNED = "thread.pruned", "deleted checkpoints of a thread"
    THREAD_COPIED = "thread.copied", "copied a thread"
    SOURCE_ATTACHED = "source.attached", "attached a source"
    SOURCE_CHANGED = "source.changed", "changed a source"
    SOURCE_REMOVED = "source.removed", "removed a source"
    SIGNED_IN = "user.signed_in", "signed in"
    USER_CHANGED = "user.changed", "changed a user"
    LINK_ISSUED = "user.link_issued", "issued a sign-in link"
    TOKEN_CREATED = "token.created", "created a token"
    TOKEN_REVOKED = "token.revoked", "revoked a token"
    LOGS_IMPORTED = "logs.imported", "imported logs"
