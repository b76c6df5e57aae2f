"""Compression of stored bytes. They begin with a marker that says how the rest is compressed."""

import threading

import zstandard

from .vocabulary import VOCABULARY

_RAW = b"\x00"
# Format 1 used no vocabulary. Its frames read the same with one.
_ZSTD = b"\x01"
_AGAINST = b"\x02"
_WORTH_COMPRESSING = 96
_LEVEL = 4
# What is left after a close match is so short that a thorough search is cheap.
_LEVEL_AGAINST = 12


def _dictionary(content: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(content, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


class _Zstd(threading.local):
    def __init__(self) -> None:
        vocabulary = _dictionary(VOCABULARY)
        vocabulary.precompute_compress(level=_LEVEL)
        self.compressor = zstandard.ZstdCompressor(level=_LEVEL, dict_data=vocabulary)
        self.decompressor = zstandard.ZstdDecompressor(dict_data=vocabulary)


_zstd = _Zstd()


def compress(data: bytes, against: bytes = b"") -> bytes:
    """Compress, against something much like the data if `expand` will be given that too."""
    if len(data) < _WORTH_COMPRESSING:
        return _RAW + data
    if against:
        compressor = zstandard.ZstdCompressor(_LEVEL_AGAINST, _dictionary(against))
        small = _AGAINST + compressor.compress(data)
    else:
        small = _ZSTD + _zstd.compressor.compress(data)
    return small if len(small) <= len(data) else _RAW + data


def expand(stored: bytes | memoryview, against: bytes = b"") -> bytes:
    marker, data = bytes(stored[:1]), bytes(stored[1:])
    if marker == _ZSTD:
        return _zstd.decompressor.decompress(data)
    if marker == _AGAINST:
        return zstandard.ZstdDecompressor(_dictionary(against)).decompress(data)
    if marker != _RAW:
        raise ValueError("These bytes are damaged, or were stored by a later release.")
    return data
