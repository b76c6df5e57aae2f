import pytest

from tests.threads.graphs import Reader


@pytest.fixture
def reader(archive, app):
    return Reader(app)
