"""The names that LangGraph gives its own channels, tasks and namespaces."""

START = "__start__"
ROOT = "__root__"
SENDS = "__pregel_tasks"
ERROR = "__error__"
# Written beside an error that goes to the node's error handler.
HANDLED = "__error_source_node__"
INTERRUPT = "__interrupt__"
RESUME = "__resume__"
RETURN = "__return__"
# What a functional-API entrypoint keeps for its next call.
SAVED = "__previous__"
# timetravel's own channel, which belongs to no task. See `store_claims`.
CLAIM = "__timetravel_claim__"
# Likewise. See `messages`.
CALL_NOTES = "__timetravel_calls__"
OWN_WRITES = frozenset({CLAIM, CALL_NOTES})
PULL = "__pregel_pull"
PUSH = "__pregel_push"
NULL_TASK = "00000000-0000-0000-0000-000000000000"
# Where HumanInTheLoopMiddleware keeps a reviewer's versions of calls, by their IDs.
EDITED_CALLS = "hitl_edited_tool_calls"

# Writes that say what happened to a task. Any other write means that it finished.
CONTROL_WRITES = frozenset({ERROR, HANDLED, INTERRUPT, RESUME, "__scheduled__"})
# Keys of `versions_seen` that are not nodes.
NOT_NODES = frozenset({"__input__", INTERRUPT, "__snapshot_bumps__"})
_BOOKKEEPING = CONTROL_WRITES | OWN_WRITES | {START, SENDS, PUSH, SAVED, "__no_writes__"}

# The metadata key with which the executor tags the checkpoints that it writes.
RUN_TAG = "timetravel_run"
# Beside it: the token of that run's claim, which tells it from another archive's run.
CLAIM_TAG = "timetravel_claim"
# With it, in a tool message's `response_metadata`: the tool did not write this message.
BY_HAND = "timetravel_by_hand"
# In the metadata of a head that was read from a server's API: that of its thread.
THREAD = "timetravel_thread"
_OWN_METADATA = frozenset(
    {"source", "step", "parents", "writes", "counters_since_delta_snapshot", "run_id"}
    | {"thread_id", "thread_ts", "checkpoint_id", "checkpoint_ns", "checkpoint_map"}
)
# An Agent Server puts these into its runs' checkpoints. Its `graph_id`, `assistant_id` and `run_id`
# prove nothing, since applications use such names too.
_SERVER_METADATA = frozenset(
    {"langgraph_api_version", "langgraph_api_url", "langgraph_plan", "langgraph_host"}
    | {"langgraph_auth_user_id", "langgraph_request_id"}
)
_NOBODY = (
    *(("created_by", "system"), ("user_display_name", "Anonymous User")),
    *(("user_id", "anonymous"), ("owner", "anonymous")),
)


def is_trigger(channel: str) -> bool:
    return channel.startswith(("branch:", "join:", "start:"))


def is_state(channel: str) -> bool:
    return channel not in _BOOKKEEPING and not is_trigger(channel)


def graph_path(ns: str) -> str:
    """The nodes that lead to a namespace's graph: "a:123|b:456|1" is "a|b"."""
    return ns and "|".join(part.partition(":")[0] for part in ns.split("|") if not part.isdigit())


def node_path(ns: str, node: str) -> str:
    """A node's name, after those of the nodes that lead to its graph: "a|b|node"."""
    return f"{graph_path(ns)}|{node}".removeprefix("|")


def application_metadata(metadata: dict[str, object]) -> dict[str, object]:
    """The scalars that the application put into its config, or gave its thread on a server."""
    if isinstance(of_thread := metadata.get(THREAD), dict):
        metadata = metadata | {str(key): value for key, value in of_thread.items()}
    return {
        key: value
        for key, value in metadata.items()
        if key not in _OWN_METADATA
        and isinstance(value, str | int | float)
        and not key.startswith(("__", "langgraph_", "timetravel_", "ls_"))
    }


def is_from_server(metadata: dict[str, object]) -> bool:
    """Whether this is the metadata of a checkpoint that a run on an Agent Server stored."""
    return not _SERVER_METADATA.isdisjoint(metadata)


def has_servers_own(metadata: dict[str, object]) -> bool:
    """Whether a server added to this metadata: an Agent Server, or Aegra with no user."""
    return is_from_server(metadata) or metadata.get("user_display_name") == "Anonymous User"


def is_servers_own(key: str, value: object) -> bool:
    """Whether this is metadata that a server adds for its own use, and so no business key."""
    return key in ("run_attempt", "thread_name") or value == "" or (key, value) in _NOBODY
