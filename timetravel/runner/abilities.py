"""What this interpreter has installed, and which kinds of run are safe with that."""

import multiprocessing
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import cast

from langsmith import tracing_context

from timetravel.errors import first_line

from . import patches
from .protocol.specs import Ability, Interpreter
from .savers.stores import SAVER_PACKAGES

# The versions of `_CORE` that the tests run on. Any others get a self-check.
TESTED = {
    ("0.6.11", "2.1.2", "0.6.5"),
    ("1.0.5", "3.0.1", "1.0.5"),
    ("1.1.10", "4.0.3", "1.0.13"),
    ("1.2.9", "4.2.0", "1.1.3"),
    ("1.3.6", "4.4.2", "1.2.0"),
}
_CORE = ("langgraph", "langgraph-checkpoint", "langgraph-prebuilt")
_CHECK_SECONDS = 20
_REFUSED: dict[Ability, str] = {
    "live": "Decisions and live actions are refused",
    "experiments": "Experiments and suites are refused",
}


def examine() -> Interpreter:
    """Describe this interpreter. Call it before any thread is started, since it may fork."""
    problems = {ability: _problem(ability, _in_fork) for ability in _REFUSED}
    return Interpreter(
        path=sys.executable,
        python=platform.python_version(),
        packages=_packages(),
        self_checked=not _is_tested(),
        refusals={ability: _refusal(ability, why) for ability, why in problems.items() if why},
    )


@cache
def refusal_of_hand_over() -> str:
    """Why no decision may be carried out in this process, which is the application's own."""
    why = _problem("live", _in_thread)
    return why and _refusal("live", why)


@cache
def _packages() -> dict[str, str]:
    found = {}
    for name in (*_CORE, *SAVER_PACKAGES, "langchain", "langchain-core"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _is_tested() -> bool:
    return tuple(map(_packages().get, _CORE)) in TESTED


def _refusal(ability: Ability, why: str) -> str:
    return (
        f"{_REFUSED[ability]} on LangGraph {_packages().get('langgraph')} in {sys.executable}, "
        f"since {why}. Upgrade timetravel."
    )


def _problem(ability: Ability, apart: Callable[[Ability], str]) -> str:
    needed = patches.EXPERIMENTS if ability == "experiments" else patches.LIVE_RUNS
    if missing := [patch.name for patch in needed if not patch.exists()]:
        return f"it lacks {', '.join(missing)}"
    return "" if _is_tested() else apart(ability)


def _self_check(ability: Ability) -> str:
    try:
        from . import self_check

        with tracing_context(enabled=False):
            self_check.check_live_runs() if ability == "live" else self_check.check_experiments()
    except Exception as error:
        return f"it failed the self-check ({first_line(error)})"
    return ""


def _in_fork(ability: Ability) -> str:
    """In a process of its own, so that no patch or cached setting is left for real runs."""
    ours, theirs = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=lambda: theirs.send(_self_check(ability)))
    with ours:
        with theirs:
            process.start()
        try:
            with suppress(EOFError):
                if ours.poll(_CHECK_SECONDS):
                    return cast(str, ours.recv())
            return "its self-check did not finish"
        finally:
            process.kill()
            process.join()


def _in_thread(ability: Ability) -> str:
    """In a thread of its own, which has neither the application's event loop nor its config."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_self_check, ability).result()
