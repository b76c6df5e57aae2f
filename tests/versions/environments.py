"""The applications' environments that `make test-all` builds, one for each LangGraph version.

Each has only what its file in `requirements/` names: no timetravel, Django, pytest or msgpack.
"""

from tests.support.apps import REPOSITORY
from tests.support.servers import program

VERSIONS = ["0.6", "1.0", "1.1", "1.2", "newest"]


def application_python(version):
    """The interpreter of an environment. Skips the test if that has not been built."""
    python = REPOSITORY / ".venv/apps" / version / "bin/python"
    return str(program(f"LangGraph {version} (make test-all)", str(python.relative_to("/"))))
