import pytest

from tests.gateway.api.recital import KEY, REPLIES
from tests.support.reciter import train_reciter
from tests.support.servers import Server


@pytest.fixture(scope="session")
def recited(tmp_path_factory):
    return train_reciter(tmp_path_factory.mktemp("recital"), REPLIES)


@pytest.fixture(scope="module")
def reciter(recited):
    flags = ("--served-model-name", "tiny", "--api-key", KEY, "--dtype", "float32")
    with Server("--model", recited, *flags) as server:
        server.http.headers["x-api-key"] = KEY
        yield server
