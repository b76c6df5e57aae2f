"""Small LangGraph applications and a store of their runs. No model or service is called."""

from importlib.util import find_spec


def has_agents() -> bool:
    """Whether `langchain` is there for the `create_agent` graphs. The `demo` extra has it."""
    return find_spec("langchain") is not None
