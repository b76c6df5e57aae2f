"""Compression of stored bytes. They begin with a marker that says how the rest is compressed."""

import json
import threading

import msgpack
import zstandard

_RAW = b"\x00"
# Format 1 used no vocabulary. Its frames read the same with one.
_ZSTD = b"\x01"
_AGAINST = b"\x02"
_WORTH_COMPRESSING = 96
_LEVEL = 4
# What is left after a close match is so short that a thorough search is cheap.
_LEVEL_AGAINST = 12

# The parts of `VOCABULARY`, a dictionary for zstd of what LangGraph and LangChain write into nearly
# every row. A row is too short to learn these from itself. Stored data refers to these bytes by
# position, so they can never change: another vocabulary needs another marker.
_VERSION = "0" * 30 + "10.0."
_CHANNELS = ("messages", "__start__", "branch:to:model", "branch:to:agent", "branch:to:tools")
_MESSAGE: dict[str, object] = {"additional_kwargs": {}, "response_metadata": {}}
_CALL = {"name": "", "args": {}, "id": "call_", "type": "tool_call"}
_USAGE = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
_DETAILS = {
    "input_token_details": {"audio": 0, "cache_read": 0, "cache_creation": 0},
    "output_token_details": {"audio": 0, "reasoning": 0},
}
_PROVIDED = {
    "token_usage": {
        "completion_tokens": 0,
        "prompt_tokens": 0,
        "total_tokens": 0,
        "completion_tokens_details": {
            "accepted_prediction_tokens": 0,
            "audio_tokens": 0,
            "reasoning_tokens": 0,
            "rejected_prediction_tokens": 0,
        },
        "prompt_tokens_details": {"audio_tokens": 0, "cached_tokens": 0},
    },
    "model_provider": "",
    "model_name": "",
    "system_fingerprint": "fp_",
    "id": "chatcmpl-",
    "service_tier": "default",
    "finish_reason": "stop",
    "logprobs": None,
    "stop_reason": "end_turn",
    "stop_sequence": None,
    "usage": {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0},
}


def _message(kind: str, name: str, **more: object) -> list[object]:
    fields = {"content": "", **_MESSAGE, "type": kind, "name": None, "id": "", **more}
    return [f"langchain_core.messages.{kind}", name, fields, "model_validate_json"]


def _versions(version: object) -> dict[str, object]:
    return {
        "channel_versions": dict.fromkeys(_CHANNELS, version),
        "versions_seen": {
            "__input__": {},
            "__start__": {"__start__": version},
            **{node: {f"branch:to:{node}": version} for node in ("model", "agent", "tools")},
        },
        "updated_channels": list(_CHANNELS),
    }


_PACKED: list[object] = [
    _PROVIDED,
    _DETAILS,
    ["langgraph.types", "Interrupt", {"value": None, "id": ""}, "__pregel_tasks", "__interrupt__"],
    _message("system", "SystemMessage"),
    _message("tool", "ToolMessage", tool_call_id="call_", artifact=None, status="success"),
    _message("human", "HumanMessage"),
    _message("ai", "AIMessage", tool_calls=[_CALL], invalid_tool_calls=[], usage_metadata=_USAGE),
    _message("ai", "AIMessage", tool_calls=[], invalid_tool_calls=[], usage_metadata=_USAGE),
    {"v": 4, "ts": "+00:00", "id": "", "channel_values": {}, **_versions(_VERSION)},
]
_JSONB = {
    "v": 4,
    "id": "",
    "ts": "+00:00",
    "versions_seen": {
        **{node: {f"branch:to:{node}": _VERSION} for node in ("model", "agent", "tools")},
        "__input__": {},
        "__start__": {"__start__": _VERSION},
    },
    "channel_values": {"branch:to:agent": None},
    "channel_versions": dict.fromkeys(_CHANNELS, _VERSION),
    "updated_channels": ["branch:to:agent", "messages"],
}
_METADATA = [
    {"source": "input", "step": 0, "parents": {}, "thread_id": "", "run_id": ""},
    {"source": "loop", "step": 0, "parents": {}, "ls_integration": "", "lc_agent_name": ""},
    {"step": 0, "source": "input", "parents": {}, "user_id": "", "updated_channels": ["__start__"]},
    {"step": 0, "source": "loop", "parents": {}, "user_id": ""},
]
_BLOBS = {"__start__": ["msgpack", [b"\x82\xa8messages", b"\x91"]], "messages": ["msgpack", []]}
_RECIPES: list[object] = [
    [
        ["jsonb", [json.dumps(_JSONB).encode()]],
        ["jsonb", [json.dumps(_METADATA[3]).encode()]],
        _BLOBS,
    ],
    [["json", [json.dumps(_METADATA).encode()]], {"branch:to:tools": ["null", [b""]]}],
]

VOCABULARY = b"".join(map(msgpack.packb, _PACKED + _RECIPES))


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
