"""The script that starts a runner, in the application's interpreter.

That interpreter need not have timetravel, and is given none of the dashboard's folders to import
from: this package is loaded from where it lies. If the interpreter will not do, the script says
why on the pipe. So it keeps to the standard library, and to syntax that old Pythons can read.

Its arguments are the pipe's descriptor, by how much to lower its priority, and msgpack's folder.
"""

import gc
import os
import sys

OLDEST_PYTHON = (3, 10)
OLDEST_LANGGRAPH = (0, 6)
ADVICE = "give the interpreter that runs your application, as in --python .venv/bin/python."


class Unfit(Exception):
    """The interpreter cannot run graphs. The message follows its path."""


def main() -> None:
    descriptor, niceness, msgpack_folder = sys.argv[1:]
    del sys.argv[1:]  # the application may read its arguments as it is imported
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    os.set_inheritable(int(descriptor), False)
    os.nice(int(niceness))
    gc.disable()  # during the imports it finds no garbage, and takes a third of their time
    try:
        _require_python()
        _require_langgraph()
        _import_runner(os.path.dirname(folder), msgpack_folder)
    except Unfit as error:
        _report(int(descriptor), f"{sys.executable} {error}")
        return
    gc.freeze()
    gc.enable()
    sys.modules["timetravel.runner.program"].serve(int(descriptor))


def _require_python() -> None:
    if sys.version_info < OLDEST_PYTHON:
        raise Unfit(
            f"is Python {sys.version.split()[0]}, and 3.10 or later is needed. Upgrade the "
            "application's Python, or leave out its graphs to only read its threads."
        )


def _require_langgraph() -> None:
    import re

    if not (version := _langgraph_version()):
        raise Unfit(f"has no LangGraph: {ADVICE}")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_LANGGRAPH:
        raise Unfit(
            f"has LangGraph {version}, and 0.6 or later is needed. Upgrade the application's "
            "LangGraph, or leave out its graphs to only read its threads."
        )


def _langgraph_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("langgraph")
    except PackageNotFoundError:
        return ""


def _import_runner(package_folder: str, msgpack_folder: str) -> None:
    from importlib import import_module
    from importlib.util import find_spec

    _import_from("timetravel", package_folder)
    if find_spec("msgpack") is None:
        # LangGraph does not bring it. `formats` borrows the dashboard's, which works on any
        # Python, and the application is not left with a package that it does not have.
        _import_from("msgpack", msgpack_folder)
        import_module("timetravel.formats.portable")  # and with it all others that use msgpack
        for name in [name for name in sys.modules if name.partition(".")[0] == "msgpack"]:
            del sys.modules[name]
    try:
        import_module("timetravel.runner.program")
    except (ImportError, AttributeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise Unfit(
            f"has LangGraph {_langgraph_version()}, which timetravel cannot use ({cause}). Check "
            "that the application starts there, and if it does, upgrade timetravel."
        ) from None


def _import_from(name: str, folder: str) -> None:
    """Import a package from its own folder, so that none of its neighbours can be imported."""
    from importlib.util import module_from_spec, spec_from_file_location

    if getattr(sys.modules.get(name), "__path__", None) != [folder]:
        spec = spec_from_file_location(name, os.path.join(folder, "__init__.py"))
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _report(descriptor: int, reason: str) -> None:
    """Send `messages.Unfit`, which cannot be imported here."""
    import json
    from multiprocessing.connection import Connection

    Connection(descriptor).send_bytes(json.dumps({"$": "Unfit", "reason": reason}).encode() + b"\n")


if __name__ == "__main__":
    main()
