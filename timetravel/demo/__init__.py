"""Small LangGraph applications and a store of their runs. No model or service is called."""

import re
from importlib.metadata import version
from importlib.util import find_spec

from timetravel.errors import Invalid


def has_agents() -> bool:
    """Whether `langchain` is there for the `create_agent` graphs. The `demo` extra has it."""
    return find_spec("langchain") is not None


def require_langgraph() -> None:
    """Raise unless the sample graphs can run. The rest of the server takes older versions."""
    found = version("langgraph")
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < (1, 3):
        raise Invalid(
            f"The demo needs LangGraph 1.3 or later, and this environment has {found}. Install "
            "timetravel in an environment of its own, as with `uv tool install`."
        )
