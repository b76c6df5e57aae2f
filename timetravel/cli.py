"""The `timetravel` script, which `manage.py` runs too."""

import atexit
import gc
import os
import sys
from importlib.metadata import PackageNotFoundError, version

from timetravel import __version__
from timetravel.errors import TimetravelError, first_line

USAGE = """\
Usage: timetravel COMMAND [options]

  demo      serve a sample store with its graphs
  serve     serve the pages and the API, sync the stores and run decisions
  worker    with a broker: sync and run decisions, beside `serve`
  ingest    attach a store by its path or URL, and sync it once
  history   print threads
  diff      print what differs between two checkpoints
  replay    run again from a checkpoint, in an experiment
  fork      the same, with edits
  suite     run, list or export regression suites
  doctor    check each source, graph and context hook
  logs      import business logs
  user      manage people, their roles and their sign-in links
  token     create, list or revoke API tokens
  policies  compare timetravel.toml with the archive's policies, or drop some
  retention preview or apply retention, and place legal holds
  erase     erase a thread, or all threads of a business key
  audit     verify, seal or export the audit trail, and make evidence bundles
  move      move a SQLite archive into Postgres

`timetravel COMMAND --help` lists a command's options. Django's own commands work too."""


def main() -> None:
    _require_one_version()
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command in ("-h", "--help", "--version") or sys.argv[1:] == ["help"]:
        print(__version__ if command == "--version" else USAGE)
        return
    # The application may be a Django project too. Its graphs get its own settings back.
    os.environ.setdefault("TIMETRAVEL_GRAPH_SETTINGS", os.environ.get("DJANGO_SETTINGS_MODULE", ""))
    os.environ["DJANGO_SETTINGS_MODULE"] = "timetravel.settings"
    if command == "demo" and not os.environ.get("TIMETRAVEL_HOME"):
        # Sample reviews must not end up in the queue and audit trail of a real archive.
        os.environ["TIMETRAVEL_HOME"] = os.path.join(".timetravel", "demo")
        os.environ.pop("TIMETRAVEL_DATABASE_URL", None)
    # At Python's defaults, a short command spends a third of its time in looking for garbage.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from django.core.management import execute_from_command_line
    from django.db import OperationalError

    try:
        execute_from_command_line(["timetravel", *sys.argv[1:]])
    except TimetravelError as error:
        sys.exit(f"timetravel: {error}")
    except OperationalError as error:  # from one of Django's own commands
        sys.exit(f"timetravel: The archive database cannot be used. {first_line(error)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _require_one_version() -> None:
    """Exit if the client of another release is installed too, since the two share their files."""
    try:
        client, server = version("timetravel-client"), version("timetravel-dashboard")
    except PackageNotFoundError:
        return
    if client != server:
        sys.exit(
            f"timetravel: timetravel-client {client} and timetravel-dashboard {server} have "
            "overwritten each other's files. Uninstall both, then install timetravel-dashboard, "
            "which includes the client."
        )
