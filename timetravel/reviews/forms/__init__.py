"""The fixed forms of the review pages. The actions check their rules, which the API shares.

Forms that follow the shape of a question or a state are in `answers` and `decision`. They are made
of `widgets`, which experiments and live actions use too.
"""

from typing import Any

from django import forms

from timetravel.forms import ExactTextField, Form, ReasonField
from timetravel.models import Review
from timetravel.reviews.bulk import MAX_ITEMS
from timetravel.reviews.claims import MAX_COMMENT, colleagues


class _KeysField(forms.Field):
    """Primary keys, leaving out what cannot be one. One too many is kept, so that it is refused."""

    widget = forms.MultipleHiddenInput

    def to_python(self, value: Any) -> list[int]:
        texts = (value or [])[: MAX_ITEMS + 1]
        return [int(text) for text in texts if text.isdecimal() and len(text) < 18]


class ReasonForm(Form):
    """The reason for one or several decisions."""

    reason = ReasonField(maxlength=False)  # a pasted text that is too long is refused, and not cut

    def __init__(self, data: Any = None) -> None:
        super().__init__(data, auto_id=False)


class SubmissionForm(ReasonForm):
    """What the review page sends besides the answer and the edits."""

    action = ExactTextField()  # the button that was pressed
    checkpoint_id = ExactTextField()
    confirm_repeat = forms.BooleanField(required=False)
    then = ExactTextField()  # set to open the next review afterwards

    def __init__(self, data: Any = None, error_field: str = "") -> None:
        super().__init__(data)
        attrs = self.fields["reason"].widget.attrs
        attrs["form"] = "decision"
        if error_field == "reason":
            attrs |= {"aria-invalid": "true", "aria-describedby": "error", "autofocus": True}


class BulkForm(ReasonForm):
    """The reviews ticked in the queue. The page that lists them sends it again, `confirmed`."""

    reason = ReasonField(required=True)
    review = _KeysField(required=False)
    verdict = ExactTextField(widget=forms.HiddenInput)
    confirmed = forms.BooleanField(required=False)

    def checkpoint_of(self, review: Review) -> str:
        """Where the review was when the page listed it."""
        return str(self.data.get(f"at.{review.pk}", ""))


class RunsForm(Form):
    """The runs of a bulk decision, whose statuses a page polls for."""

    run = _KeysField(required=False)


class BacklogForm(ReasonForm):
    """Dismisses the backlog of one queue or, if none is named, of all the actor's."""

    queue = forms.CharField(required=False, strip=False)


class TeamForm(Form):
    """Claims, releases, assigns, dismisses, restores or comments on a review, as `do` says."""

    do = ExactTextField()
    to = ExactTextField(widget=forms.Select({"aria-label": "Colleague", "data-no-draft": True}))
    text = ExactTextField(
        widget=forms.Textarea(
            {"rows": 2, "maxlength": MAX_COMMENT, "aria-label": "A comment for colleagues"}
        )
    )

    def __init__(self, review: Review, data: Any = None) -> None:
        super().__init__(data, auto_id=False)
        # Looked up only if the list is rendered, which a poll does not do.
        self.fields["to"].widget.choices = lambda: [(name, name) for name in colleagues(review)]
