import os

import pytest
from hypothesis import settings

from tests.support.servers import run_postgres

for name in [name for name in os.environ if name.startswith(("TIMETRAVEL_", "LANGGRAPH_"))]:
    del os.environ[name]
for prefix in ("LANGSMITH", "LANGCHAIN"):
    os.environ[f"{prefix}_TRACING"] = os.environ[f"{prefix}_TRACING_V2"] = "false"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def postgres():
    with run_postgres() as server:
        yield server
