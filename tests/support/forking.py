"""Starting a runner's process as a fork of one that has LangGraph imported already.

Many tests kill the process, and importing LangGraph anew would take most of their time.
Served dashboards, and tests with the `spawned_runners` fixture, start theirs as usual.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["timetravel.runner.program", "timetravel.runner.savers.sqlite", "pytest"]
)
_PATH = list(sys.path)  # as it is before any test loads an application


def start(command, **options):
    """In place of `subprocess.Popen`. Only this interpreter can be forked."""
    return (ForkedPopen if command[0] == sys.executable else subprocess.Popen)(command, **options)


class ForkedPopen:
    """What `Child` uses of `subprocess.Popen`, for `python -u SCRIPT DESCRIPTOR ...`."""

    def __init__(self, command, *, pass_fds, env, **ignored):
        _, _, script, _, *arguments = command
        self._lock = threading.Lock()  # only one thread can read the exit code
        started, theirs = _context.Pipe()
        with started, theirs, Connection(os.dup(*pass_fds)) as pipe:
            self._process = _context.Process(
                target=_run, args=(script, pipe, arguments, env, _PATH, theirs)
            )
            self._process.start()
            theirs.close()
            started.recv()  # from here on, it has a process group to be killed by
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self.poll()

    def poll(self):
        with self._lock:
            return self._process.exitcode

    def wait(self, timeout=None):
        with self._lock:
            self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("runner", timeout)
        return self.returncode


def _run(script, pipe, arguments, env, path, started):
    os.setsid()
    with started:
        started.send(True)
    os.dup2(2, 1)
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(env)
    with pipe:
        sys.argv = [script, str(os.dup(pipe.fileno())), *arguments]
    runpy.run_path(script, run_name="__main__")
