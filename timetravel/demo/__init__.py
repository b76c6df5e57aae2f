"""Four small LangGraph applications and a store of their runs. No model or service is called."""

from importlib.util import find_spec


def has_agents() -> bool:
    """The two `create_agent` graphs need `langchain`, which the `demo` extra installs."""
    return find_spec("langchain") is not None
