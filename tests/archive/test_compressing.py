import hashlib

import pytest
import zstandard

from timetravel.archive.compressing import VOCABULARY, compress, expand

TEXT = b'{"channel_versions": {"messages": 1}, "versions_seen": {}} The parcel is Late. ' * 3


def test_the_vocabulary_never_changes():
    assert hashlib.sha256(VOCABULARY).hexdigest()[:32] == "a4c09c4070e533d67b0b2f527f5966d8"


def test_what_was_stored_without_the_vocabulary_still_reads():
    assert expand(b"\x01" + zstandard.compress(TEXT, 3)) == expand(b"\x00" + TEXT) == TEXT


def test_a_release_without_the_vocabulary_fails_rather_than_misreads():
    with pytest.raises(zstandard.ZstdError):
        zstandard.decompress(compress(TEXT)[1:])


def test_text_is_stored_as_its_difference_from_its_words():
    stored = compress(TEXT, against=TEXT.lower())
    assert len(stored) < len(compress(TEXT))
    assert expand(stored, against=TEXT.lower()) == TEXT


def test_an_unknown_marker_is_refused():
    with pytest.raises(ValueError, match="later release"):
        expand(b"\x07" + TEXT)
