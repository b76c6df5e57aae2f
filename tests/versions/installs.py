"""Building the two distributions, and installing them with uv."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.apps import REPOSITORY
from tests.versions.environments import application_python

UV = str(Path(sys.executable).with_name("uv"))


def run(*command, **options):
    """What a command prints. It must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(project, folder, *options):
    """A wheel, which is made from the project's sdist unless the options say `--wheel`."""
    run(UV, "build", "--no-build-isolation", "-p", sys.executable, "-o", folder, *options, project)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(python, *what):
    run(UV, "pip", "install", "--python", python, *what)


def packages(python):
    return set(run(UV, "pip", "freeze", "--python", python).splitlines())


def empty_environment(folder, python):
    run(UV, "venv", "--python", python, folder)
    return folder / "bin/python"


def copy_of_application(version, folder):
    """The interpreter of a copy of an application's environment, which may be changed."""

    def link(source, target):  # installers replace a file, and never write to it
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    original = Path(application_python(version)).parents[1]
    ignore = shutil.ignore_patterns(".lock")
    shutil.copytree(original, folder, symlinks=True, copy_function=link, ignore=ignore)
    return folder / "bin/python"


def repository_of_today(folder):
    """A git repository of what the distributions are built from, as it lies in this checkout."""
    ignore = shutil.ignore_patterns("__pycache__")
    for name in ("timetravel", "templates", "static", "client"):
        shutil.copytree(REPOSITORY / name, folder / name, ignore=ignore)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-nm", "Add all"]):
        run(*git, *command, cwd=folder)
    return folder
