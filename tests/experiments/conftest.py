import pytest

from tests.experiments.bench import Lab


@pytest.fixture
def lab(archive, app, host):
    """Whatever a test does, the application's store must end as its last own call left it."""
    with Lab(app, host) as found:
        yield found
        assert found.stored is None or found.stored == found.store_bytes()
