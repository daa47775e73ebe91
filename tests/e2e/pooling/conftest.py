import pytest

from tests.support.pooling import EMBEDDER
from tests.support.servers import Server


@pytest.fixture(scope="package")
def embedder():
    """As a user would start it. Leave it idle and whole."""
    with Server("--model", EMBEDDER) as running:
        yield running


@pytest.fixture(scope="package")
def reference():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER, device="cpu")
