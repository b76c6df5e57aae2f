"""The events that the audit trail records, and the actors who cause them.

To record something new, add an `Event` and call `log.record` last in the action's transaction.
"""

from dataclasses import dataclass

from django.db import models


class Event(models.TextChoices):
    """The trail's whole vocabulary. A label reads on from the actor's name."""

    REVIEW_DECIDED = "review.decided", "decided a review"
    RUN_STARTED = "run.started", "started a run"
    RUN_ENDED = "run.ended", "ended a run"
    RUN_CANCELLED = "run.cancel_requested", "asked to cancel a run"
    RUN_SUSPENDED = "run.suspended", "stopped a run between two steps, for a restart"
    RUN_CONTINUED = "run.continued", "went on with a run after a restart"
    RUN_REPEATED = "run.repeated", "noticed that the application had run the same step"
    RUN_SETTLED = "run.settled", "settled a run"
    GRAPH_CHOSEN = "thread.graph_chosen", "chose a thread's graph"
    GRAPH_SET_UP = "graph.set_up", "set up a graph"
    GRAPHS_RELOADED = "graph.reloaded", "reloaded the graphs"
    NOTE_ADDED = "thread.note_added", "added a note"
    NOTE_CORRECTED = "thread.note_corrected", "corrected a note"
    NOTE_WITHDRAWN = "thread.note_withdrawn", "withdrew a note"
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
    LOGS_IMPORT_UNDONE = "logs.import_undone", "undid an import of logs"
    APPROVAL_GIVEN = "review.approved_first", "gave the first of two approvals"
    APPROVAL_VOIDED = "review.approval_voided", "voided a first approval"
    REVIEW_CLAIMED = "review.claimed", "claimed a review"
    REVIEW_RELEASED = "review.released", "released a review"
    REVIEW_ASSIGNED = "review.assigned", "assigned a review"
    REVIEW_COMMENTED = "review.commented", "commented on a review"
    REVIEW_ESCALATED = "review.escalated", "escalated a review"
    REVIEW_DISMISSED = "review.dismissed", "dismissed a review"
    REVIEW_RESTORED = "review.restored", "restored a review"
    POLICIES_CHANGED = "policies.changed", "changed the policies"
    DELIVERY_RETRIED = "delivery.retried", "sent a delivery again"
    EXPERIMENT_STARTED = "experiment.started", "started an experiment"
    EXPERIMENT_CONTINUED = "experiment.continued", "continued an experiment"
    EXPERIMENT_CONFIRMED = "experiment.effect_confirmed", "let an experiment have a real effect"
    EXPERIMENT_DELETED = "experiment.deleted", "deleted an experiment"
    THREAD_RETRIED = "thread.retried", "retried a failed step"
    THREAD_CONTINUED = "thread.continued", "continued a stalled run"
    RESULT_GIVEN = "thread.result_given", "gave a step's result by hand"
    THREAD_ENDED = "thread.ended", "ended an unfinished run"
    THREAD_EDITED = "thread.edited", "edited a thread's state"
    THREAD_ROLLED_BACK = "thread.rolled_back", "rolled a thread back"
    EXPERIMENT_ADOPTED = "thread.experiment_adopted", "adopted an experiment's result"
    SUITE_CHANGED = "suite.changed", "changed a suite"
    SUITE_RUN = "suite.run", "ran a suite"
    THREAD_VIEWED = "thread.viewed", "viewed a thread"
    UNMASKED = "thread.unmasked", "revealed masked values"
    EXPORTED = "data.exported", "exported data"
    HOLD_PLACED = "hold.placed", "placed a legal hold"
    HOLD_LIFTED = "hold.lifted", "lifted a legal hold"
    RETENTION_APPLIED = "retention.applied", "applied retention"
    STORE_TRIM_PLANNED = "store.trim_planned", "began to trim a thread in its store"
    STORE_TRIMMED = "store.trimmed", "trimmed a thread in its store"
    SIGN_IN_FAILED = "user.sign_in_failed", "failed to sign in"
    SIGN_IN_LOCKED = "user.sign_in_locked", "was locked out"
    SIGN_IN_UNLOCKED = "user.sign_in_unlocked", "lifted a lock-out"
    SIGNED_OUT = "user.signed_out", "signed out"
    SEALED = "archive.sealed", "sealed checkpoints"
    ACKNOWLEDGED = "archive.findings_acknowledged", "acknowledged a change to sealed rows"
    BUNDLE_IMPORTED = "bundle.imported", "imported an evidence bundle"
    RESUMED_OUTSIDE = "thread.resumed_outside", "noticed a resume made outside the dashboard"
    EDITED_OUTSIDE = "thread.edited_outside", "noticed an edit made outside the dashboard"
    SOURCE_REMOVING = "source.removal_began", "began to remove a source"
    ARCHIVE_MOVED = "archive.moved", "moved the archive to Postgres"
    DELETIONS_DECLINED = "source.deletions_declined", "kept threads that had left their store"
    ARCHIVE_ENCRYPTED = "archive.encrypted", "encrypted values that were stored in clear"


@dataclass(frozen=True, slots=True)
class Actor:
    """Who is acting. `key` is "user:7", "token:3", "shell" or "system", and never names anyone."""

    key: str
    name: str
    roles: frozenset[str] = frozenset()  # those that hold for every source
    scoped: frozenset[tuple[str, int]] = frozenset()  # a role, and the key of its one source


SYSTEM = Actor("system", "timetravel")
# Whoever can run commands can also read and write the archive directly.
SHELL = Actor("shell", "command line", frozenset({"admin"}))
