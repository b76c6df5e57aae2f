"""Writing a suite to a file that runs without the archive."""

from django.db import transaction

from timetravel.access.masking import masks_for
from timetravel.access.permissions import Permission, require
from timetravel.access.viewing import allow_reveal
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Invalid
from timetravel.models.suites import Suite

from .files import write_suite
from .packing import masked_case, pack
from .queries import cases_of


def export_suite(*, actor: Actor, suite: Suite, unmasked: bool = False, reason: str = "") -> bytes:
    """Like any look behind the masks, an `unmasked` export takes a reason."""
    require(actor, Permission.EXPERIMENT, suite.source)
    if unmasked:
        require(actor, Permission.UNMASK, suite.source)
    if not (cases := list(cases_of(suite))):
        raise Invalid(f"The suite {suite} has no cases to export.")
    packed = list(map(pack, cases))
    if not unmasked:
        packed = [masked_case(case, masks_for(suite.source)) for case in packed]
    data = write_suite(suite.name, packed, masked=not unmasked)
    with transaction.atomic():
        for thread in {case.thread for case in cases}:
            if unmasked:
                allow_reveal(actor=actor, thread=thread, reason=reason, suite=suite.name)
            details = {"what": "suite", "suite": suite.name, "masked": not unmasked}
            record(Event.EXPORTED, actor=actor, thread=thread, details=details)
    return data
