import pytest

from tests.audit.test_chain import append
from tests.support.archives import on_both_archives
from timetravel.audit.events import SHELL, Event
from timetravel.audit.log import erase_details, record
from timetravel.audit.verification import export_lines, verify
from timetravel.errors import Invalid
from timetravel.models import AuditEntry, AuditPayload


def erase(*numbers):
    erased = erase_details(AuditEntry.objects.filter(seq__in=numbers))
    record(Event.THREAD_ERASED, actor=SHELL, details={"erased_entries": erased})
    return erased


@on_both_archives
def test_only_the_gaps_that_an_erasure_lists_are_accepted(archive):
    append(4)
    assert erase(1, 3) == [1, 3]
    assert verify(export_lines())[0] == 5
    AuditPayload.objects.filter(pk=2).delete()
    with pytest.raises(Invalid, match="details of entry 2 were removed"):
        verify(export_lines())


def test_erasing_an_erasure_takes_over_its_gaps(db):
    append(2)
    erase(1)
    assert erase(3) == [1, 3]
    assert verify(export_lines())[0] == 4


def test_an_erasure_cannot_excuse_a_later_entry_and_no_other_event_excuses_any(db):
    record(Event.THREAD_ERASED, actor=SHELL, details={"erased_entries": [2]})
    append(1)
    record(Event.NOTE_ADDED, actor=SHELL, details={"erased_entries": [2]})
    AuditPayload.objects.filter(pk=2).delete()
    with pytest.raises(Invalid, match="details of entry 2 were removed"):
        verify(export_lines())


@pytest.mark.slow
def test_an_erasure_during_an_export_is_part_of_that_export(db):
    append(502)
    lines = export_lines()
    first = next(lines)
    erase(502)
    assert verify([first, *lines])[0] in (502, 503)
