import pytest

from tests.e2e.bad_input.front import front_on
from tests.e2e.bad_input.tiny import serve_tiny


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    with serve_tiny(tmp_path_factory.mktemp("tiny")) as server:
        yield server


@pytest.fixture
async def front(bus):
    async with front_on(bus) as http:
        yield http
