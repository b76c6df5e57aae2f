"""The interpreters that run graphs: which one a graph gets, and its runner's environment."""

import os
import shutil
import sys
from pathlib import Path

from timetravel.errors import Invalid

_EXAMPLE = "Give the interpreter that runs your application, such as .venv/bin/python."


def find_interpreter(text: str, folder: Path) -> str:
    """The path of an interpreter, given as a file, an environment's folder or a command.

    Links are not followed, since an environment's `python` is a link that leads out of it.
    """
    path = Path(os.path.abspath(folder / os.path.expanduser(text)))
    if path.is_dir():
        path /= "bin/python"
    elif os.sep not in text and not path.exists() and (found := shutil.which(text)):
        path = Path(os.path.abspath(found))
    if not path.is_file():
        raise Invalid(f"There is no Python at {path}. {_EXAMPLE}")
    if not os.access(path, os.X_OK):
        raise Invalid(f"{path} is not a program that this user may run. {_EXAMPLE}")
    return str(path)


def default_interpreter() -> str:
    """That of the active virtual environment. Empty stands for timetravel's own."""
    active = os.environ.get("VIRTUAL_ENV")
    if not active or Path(active).resolve() == Path(sys.prefix).resolve():
        return ""
    return find_interpreter(os.path.join(active, "bin", "python"), Path.cwd())


def environment_for(python: str) -> dict[str, str]:
    """A runner's variables: as if the interpreter's environment had been activated."""
    environment = dict(os.environ)
    if (settings := environment.pop("TIMETRAVEL_GRAPH_SETTINGS", None)) is not None:
        environment.pop("DJANGO_SETTINGS_MODULE", None)
        environment |= {"DJANGO_SETTINGS_MODULE": settings} if settings else {}
    if python:
        programs = Path(python).parent
        environment.pop("VIRTUAL_ENV", None)
        if (programs.parent / "pyvenv.cfg").is_file():
            environment["VIRTUAL_ENV"] = str(programs.parent)
            environment["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
    return environment
