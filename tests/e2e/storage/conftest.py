import pytest

from tests.e2e.storage.harness import NAME
from tests.support.servers import TINY, model_with


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """Flags for a model whose tokens do not depend on its batch, even on a CPU."""
    model = model_with(tmp_path_factory.mktemp("storage") / "model", **TINY, max_position_embeddings=32768)
    return *model, "--served-model-name", NAME, "--dtype", "float64"
