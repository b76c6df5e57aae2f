"""What the thread page says about holds, thinning and trims."""

from typing import Any

from django import template

from timetravel.archive.belongings import Belongings
from timetravel.archive.erasing import holds_on
from timetravel.models import Thread
from timetravel.models.experiments import Experiment
from timetravel.models.retention import Hold, Thinning, Trim
from timetravel.retention.deletions import waiting_deletions

register = template.Library()
register.simple_tag(waiting_deletions)


@register.simple_tag
def retention_of(thread: Thread, has: Belongings | None = None) -> dict[str, Any]:
    if has is not None and has.isdisjoint({Hold, Thinning, Trim, Experiment}):
        return {}
    trim = Trim.objects.filter(thread=thread, state=Trim.State.DONE).first()
    return {
        "holds": list(holds_on(thread).order_by("pk")),
        "thinning": Thinning.objects.filter(thread=thread, removed__gt=0).first(),
        "trim": trim if trim and thread.checkpoint_set.filter(gone=True).exists() else None,
    }
