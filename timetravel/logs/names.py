"""The usual spellings of a line's parts. Letter case and separators make no difference."""

import re
from functools import lru_cache

# For each part, the best name comes first.
_SPELLINGS = {
    "time": "timestamp time ts datetime asctime timerepr created createdat eventtime logtime "
    "timeunixnano timemillis timestampms timeutc timestamputc timetimestamp date t",
    "level": "level levelname severitytext severity loglevel lvl levelno",
    "message": "message msg event body log text logmessage mt m",
    "logger": "logger loggername loglogger",
    "traceback": "traceback exceptionstacktrace exception excinfo exctext stacktrace stack "
    "stackinfo errorstacktrace errorstack errstack",
    "thread_id": "threadid langgraphthreadid genaiconversationid",
    "checkpoint_id": "checkpointid langgraphcheckpointid",
    "ns": "checkpointns langgraphcheckpointns",
    "node": "langgraphnode node nodename",
    "task_id": "taskid langgraphtaskid",
    "source_name": "timetravelsource",
    "uid": "logrecorduid",
}
_PARTS = {
    name: (part, rank)
    for part, names in _SPELLINGS.items()
    for rank, name in enumerate(names.split())
}
_WRAPPERS = re.compile(
    r"^(?:(?:extra|context|ctx|fields|attributes|meta|metadata|labels|record|data|config"
    r"|configurable|jsonPayload|mdc|properties|langgraph)\.)+(?=.)",
    re.IGNORECASE,
)
# These describe the deployment or the logging call, and so cannot tell whose line it is.
_NOT_KEYS = re.compile(
    r"(ls)?(model|provider)(name|id|type)?|env|environment|stage|region|zone|cluster|version"
    r"|(tenant|org|organi[sz]ation|workspace|project|assistant|graph|service|app|host)(name|id)?"
    r"|name|status|method|type|kind|source|step|locale|lang|language|currency|temperature"
    r"|pid|process|processname|thread|threadname|lineno|module|filename|pathname|funcname"
)


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def unwrapped(path: str) -> str:
    """`extra.order_id` is `order_id`."""
    return _WRAPPERS.sub("", path)


@lru_cache(maxsize=4096)
def part_of(path: str) -> tuple[str, tuple[bool, int]] | None:
    """Which part of a line this field is, and its rank among the fields that could be it."""
    name = unwrapped(path)
    # For OpenTelemetry, ECS and loguru, this is the operating system's thread.
    if name == "thread.id" or (found := _PARTS.get(_bare(name))) is None:
        return None
    return found[0], (name != path and path != f"record.{name}", found[1])


@lru_cache(maxsize=4096)
def key_names(path: str) -> tuple[str, ...]:
    """The business keys that a field may be: `order.id` may also be `order_id`."""
    names = {path.rpartition(".")[2], "_".join(path.split(".")[-2:])}
    return () if any(_NOT_KEYS.fullmatch(_bare(name)) for name in names) else tuple(names)
