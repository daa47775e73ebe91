import pytest

from tests.gateway.api.sglang.native import Tiny


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """Shared by the tests of this folder. Leave it idle and whole, and with no session open."""
    with Tiny(tmp_path_factory.mktemp("tiny")) as server:
        yield server


@pytest.fixture(scope="package")
def incremental(tiny):
    """A second gateway of that server."""
    with tiny.gateway("--incremental-streaming-output") as gateway:
        yield gateway
