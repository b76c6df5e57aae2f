import pytest

from tests.support.gateway import gateway_to


@pytest.fixture
def server(server):
    return server.emptied()


@pytest.fixture
def gateway(server):
    with gateway_to(server.url) as opened:
        yield opened
