import pytest

from tests.runner.harness import Postgres, Sqlite, runs


@pytest.fixture(scope="module")
def postgres_store(postgres):
    with postgres.database() as url:
        yield Postgres(url).setup()


@pytest.fixture
def sqlite_store(tmp_path):
    return Sqlite(tmp_path / "store.sqlite")


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture(autouse=True)
def no_runs_yet():
    runs.clear()
