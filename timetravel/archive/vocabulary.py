"""What LangGraph and LangChain write into nearly every row, as a dictionary for zstd.

A row is too short to learn these from itself. Stored data refers to these bytes by position, so
they can never change: another vocabulary needs another marker in `recipes`.
"""

import msgpack

_ZEROS = "0" * 30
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
    names = ("__start__", "messages", "branch:to:model", "branch:to:agent", "branch:to:tools")
    return {
        "channel_versions": dict.fromkeys(names, version),
        "versions_seen": {
            "__input__": {},
            "__start__": {"__start__": version},
            **{node: {f"branch:to:{node}": version} for node in ("model", "agent", "tools")},
        },
        "updated_channels": list(names),
    }


_PACKED = [
    _PROVIDED,
    _DETAILS,
    ["langgraph.types", "Interrupt", {"value": None, "id": ""}, "__pregel_tasks", "__interrupt__"],
    _message("system", "SystemMessage"),
    _message("tool", "ToolMessage", tool_call_id="call_", artifact=None, status="success"),
    _message("human", "HumanMessage"),
    _message("ai", "AIMessage", tool_calls=[_CALL], invalid_tool_calls=[], usage_metadata=_USAGE),
    _message("ai", "AIMessage", tool_calls=[], invalid_tool_calls=[], usage_metadata=_USAGE),
    {"v": 4, "ts": "+00:00", "id": "", "channel_values": {}, **_versions(f"{_ZEROS}10.0.")},
    {"__start__": ["msgpack", [b""]], "messages": ["msgpack", [b""]], "null": ["null", [b""]]},
]
_VERSION = f'"{_ZEROS}10.0."'
_JSON = (
    '{"v": 4, "id": "", "ts": "+00:00", "versions_seen": {'
    f'"agent": {{"branch:to:agent": {_VERSION}}}, "model": {{"branch:to:model": {_VERSION}}}, '
    f'"tools": {{"branch:to:tools": {_VERSION}}}, '
    f'"__input__": {{}}, "__start__": {{"__start__": {_VERSION}}}}}, "channel_values": {{}}, '
    f'"channel_versions": {{"messages": {_VERSION}, "__start__": {_VERSION}, '
    f'"branch:to:": null}}, "updated_channels": ["__start__", "messages"]}}'
    '{"step": 0, "source": "input", "parents": {}, "user_id": "", "thread_id": "", "run_id": ""}'
    '{"source": "loop", "step": 0, "parents": {}, "ls_integration": "", "lc_agent_name": ""}'
)

VOCABULARY = b"".join(map(msgpack.packb, _PACKED)) + _JSON.encode()
