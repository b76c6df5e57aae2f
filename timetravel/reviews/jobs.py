"""A decision's run, from the worker's side: its job, and what the store proves if it is lost."""

from timetravel.accounts.permissions import Permission
from timetravel.archive import open_reviews
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.store_claims import author_of, require_unclaimed
from timetravel.errors import Conflict
from timetravel.models import Decision, Review, Run
from timetravel.runner.protocol.jobs import LiveJob
from timetravel.runs.finish import note_finished
from timetravel.runs.jobs import LiveKind, build_job

_ASKED = ("action", "answer", "edits", "argument_edits")


class DecisionKind(LiveKind):
    """A decision or its preview. A handed-over one has the same job, which its application does."""

    @staticmethod
    def permission(run: Run) -> Permission:
        return Permission.DECIDE if run.live else Permission.PREVIEW

    @staticmethod
    def job_for(run: Run) -> LiveJob:
        review = Review.objects.select_related("thread__source").get(pk=run.review_id or 0)
        history, decision = ArchivedHistory(review.thread), run.decision
        for row in filter(None, (run, decision)):
            row.require_readable()
        request = {name: getattr(decision, name) for name in _ASKED} if decision else run.request
        job = build_job(run.pk, review, history, run.graph, **request)
        if decision is None:
            return job
        if decision.checkpoint_id != review.checkpoint_id:
            raise Conflict("The state was edited after this decision was made. Review it again.")
        require_unclaimed(history, confirmed_at=run.created_at if run.request["repeat"] else None)
        # Resuming also retries every failed task, with any answer that it was given.
        if decision.action == Decision.Action.RESUME and not run.request["repeat"]:
            if history.standing.failures:
                raise Conflict(
                    "A node of this step has failed since this decision. Review it again."
                )
            if nodes := open_reviews.in_progress(review, history):
                raise Conflict(f"The application may be running {', '.join(nodes)} right now.")
            if nodes := open_reviews.may_have_ended(history):
                raise Conflict(
                    f"The application has answered {', '.join(nodes)} since this decision, and "
                    "resuming may repeat its effects. Review it again."
                )
        note_finished(run, history)
        return job

    @staticmethod
    def proven(run: Run, history: ArchivedHistory) -> str:
        standing = history.standing
        heads = filter(None, map(history.outline, standing.heads))
        ours = [head for head in heads if author_of(head) == run.pk]
        if run.decision and run.decision.action == Decision.Action.SAVE:
            return Run.Status.SUCCEEDED if ours else Run.Status.FAILED  # it runs no node
        looped = any(head.origin == "loop" for head in ours)
        advanced = looped or (ours and standing.status == "done")
        if not advanced or standing.busy or standing.unapplied or standing.problem:
            return Run.Status.UNKNOWN
        if run.review and open_reviews.is_pending(run.review, history):
            return Run.Status.UNKNOWN
        return Run.Status.FAILED if standing.failures else Run.Status.SUCCEEDED
