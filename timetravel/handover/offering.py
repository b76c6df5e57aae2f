from timetravel.models import Decision, Run


def hand_over(decision: Decision, request: dict[str, object]) -> Run:
    """Called in the deciding transaction in place of queueing a run, with the thread's lock."""
    raise NotImplementedError


def why_not_handed_over(*, action: str, has_edits: bool) -> str:
    """Why the application could not carry out such a decision, or an empty string."""
    return ""
