"""What each kind of source can do. Code asks `source.capabilities`, and never for a kind.

The kinds that have no store to attach are here. Each of the others declares its capabilities in its
own module in `sources/backends/`, which the app's configuration loads when one is first asked for.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import cast

from django.apps import apps

from timetravel.apps import TimetravelConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """What holds for every source of one kind. Settings such as `read_only` come on top."""

    label: str
    # It has a store at an address, which timetravel reads and keeps up with.
    synced: bool = False
    # The archive gets the bytes that the application stored, and not a rendering of them.
    lossless: bool = True
    # An application runs its threads, so its questions wait for answers and its health matters.
    live: bool = True
    # Its rows are first saved here, so there is no other copy, and none that could arrive again.
    written_here: bool = False
    # It keeps the experiments on another source's threads. Lists, seals and health leave it out.
    for_experiments: bool = False
    # timetravel itself can carry out decisions and live actions on its threads.
    can_resume: bool = False
    # The package of the LangGraph saver with which the runner can open its store.
    saver: str = ""
    # Its store can be read again, to compare the rows with the sealed ones.
    can_verify: bool = False
    # Whole threads can be deleted from its store.
    can_erase: bool = False
    # A thread's older checkpoints can be removed from its store.
    can_trim: bool = False
    # A state's text may hold a NUL character.
    stores_nul: bool = True
    # What a review and a thread's page say without `can_resume`.
    why_no_decisions: str = "Only this thread's own application can resume it."
    why_no_live_actions: str = "Only this thread's own application can change it."

    def with_server(self) -> "Capabilities":
        """These, for a source whose server is known. All changes then go through that server."""
        return replace(self, can_resume=True, saver="", can_erase=False, can_trim=False)

    @property
    def is_store(self) -> bool:
        """Whether the archive is an application's store, so that changing it changes live state."""
        return self.live and self.written_here

    @property
    def kept_by_application(self) -> bool:
        """Whether an application has a copy of its threads besides the archive's."""
        return self.live and not self.written_here


class Kind(StrEnum):
    """The kinds of source that timetravel makes itself."""

    UPLOAD = "upload"
    PUSH = "push"
    CHECKPOINTER = "checkpointer"
    EXPERIMENTS = "experiments"


_BUILT_IN: dict[str, Capabilities] = {
    Kind.UPLOAD: Capabilities(
        label="Upload",
        live=False,
        why_no_decisions="This thread is from an uploaded copy, which is never run live.",
        why_no_live_actions="This thread is from an uploaded copy, which is never changed or run "
        "live.",
    ),
    Kind.PUSH: Capabilities(
        label="Pushed",
        why_no_decisions="This thread was pushed here, so only its own application can resume it. "
        "To review it, turn on “Hand decisions over” for its source.",
        why_no_live_actions="This thread was pushed here. Only its own application can change it.",
    ),
    Kind.CHECKPOINTER: Capabilities(label="Checkpointer", written_here=True, can_resume=True),
    Kind.EXPERIMENTS: Capabilities(
        label="Experiments",
        live=False,
        written_here=True,
        for_experiments=True,
        why_no_decisions="An experiment's questions are answered on its own page.",
        why_no_live_actions="This is an experiment, not a live thread. Fork it instead.",
    ),
}


def _all() -> dict[str, Capabilities]:
    return cast(TimetravelConfig, apps.get_app_config("timetravel")).attachable | _BUILT_IN


def capabilities_of(kind: str) -> Capabilities:
    return _BUILT_IN.get(kind) or _all()[kind]


def kinds_where(test: Callable[[Capabilities], bool]) -> list[str]:
    """The kinds whose capabilities pass a test, for a filter such as `source__kind__in`."""
    return [str(kind) for kind, capabilities in _all().items() if test(capabilities)]


def experiment_kinds() -> list[str]:
    """Like `kinds_where` for `for_experiments`, which no backend is and so none need be loaded."""
    return [str(kind) for kind, capabilities in _BUILT_IN.items() if capabilities.for_experiments]


def kind_choices() -> dict[str, str]:
    """The choices of `Source.kind`. Being a function, they change without a migration."""
    return {str(kind): capabilities.label for kind, capabilities in _all().items()}
