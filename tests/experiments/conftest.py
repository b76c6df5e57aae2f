import pytest

from tests.experiments.support import Experiments


@pytest.fixture
def experiments(archive, app, host):
    """Whatever a test does, the application's store must end as its last own call left it."""
    with Experiments(app, host) as found:
        yield found
        assert found.stored is None or found.stored == found.store_bytes()
