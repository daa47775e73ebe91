"""Other people's clients, unchanged, against real servers. `./run clients` installs them and runs this.

The files are named check_*.py, so that the default suite passes them by.
"""

import os

import pytest

from tests.gateway.api.recital import KEY, REPLIES
from tests.support.pooling import EMBEDDER
from tests.support.servers import Server

LITELLM_OFFLINE = {
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env files
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}
os.environ.update(LITELLM_OFFLINE)  # It reads them as it is imported


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """A tiny reasoning model with tools, whose replies are known. It needs a key."""
    from tests.support.reciter import train_reciter

    folder = train_reciter(tmp_path_factory.mktemp("recital"), REPLIES)
    with Server("--model", folder, "--served-model-name", "tiny", "--api-key", KEY) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


@pytest.fixture(scope="session")
def embedder():
    with Server("--model", EMBEDDER, "--served-model-name", "embedder") as server:
        yield server


@pytest.fixture(scope="session")
def vector(embedder):
    """Of "Hello", as plain numbers and through no SDK."""
    return embedder.http.post("/v1/embeddings", json={"input": "Hello"}).json()["data"][0]["embedding"]


@pytest.fixture(scope="module")
def offline(smollm, tmp_path_factory):
    """The variables of a client that may read the model that `smollm` has fetched, and ask no hub."""
    switches = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")
    cache = {"HF_DATASETS_CACHE": str(tmp_path_factory.mktemp("datasets"))}
    return os.environ | dict.fromkeys(switches, "1") | cache
