import pytest

from tests.gateway.stand import stand_on


@pytest.fixture
async def stand(broker, anyio_backend):
    async with stand_on(broker) as running:
        yield running
