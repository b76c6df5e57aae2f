"""Making `durability="sync"` safe for subgraphs that are compiled with `checkpointer=False`.

LangGraph 1.3 hands the mode down to them, and after their first step waits for a save that was
never started. The run then dies of an AttributeError, with that step's effects already made.
"""

from collections.abc import Generator
from typing import Any

from langgraph.pregel._loop import PregelLoop

_PENDING_SAVE = "_put_checkpoint_fut"


class _NothingToSave:
    """Stands for the pending save of a loop without a saver. Other loops set their own."""

    def __get__(self, loop: PregelLoop | None, owner: type) -> "_NothingToSave":
        if loop is not None and loop.checkpointer is not None:
            raise AttributeError(_PENDING_SAVE)
        return self

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()

    def result(self) -> None:
        pass


def allow_stateless_subgraphs() -> None:
    if not hasattr(PregelLoop, _PENDING_SAVE):
        setattr(PregelLoop, _PENDING_SAVE, _NothingToSave())
