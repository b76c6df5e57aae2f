import pytest

from tests.insights.graphs import Reader


@pytest.fixture
def reader(archive, app):
    return Reader(app)
