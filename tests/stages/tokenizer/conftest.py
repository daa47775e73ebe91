import pytest

from tests.stages.tokenizer import models as m


@pytest.fixture(scope="session")
def smol():
    """SmolLM2 with markers of several tokens."""
    return m.Served(m.hub_folder(m.SMOLLM2), **m.MARKER_FLAGS)


@pytest.fixture(scope="session")
def smol3():
    return m.Served(m.hub_folder(m.SMOLLM3))


@pytest.fixture
def small(tmp_path):
    def serve(template=m.PLAIN, generation=None, **flags):
        added = [*m.THINK_TOKENS, *m.CALL_TOKENS]
        return m.Served(m.write_model(tmp_path, template, added, generation=generation), **flags)

    return serve
