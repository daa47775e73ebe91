import pytest

from tests.images.site import serving_site
from tests.images.tiny import Reference, save_tiny
from tests.stages.tokenizer.models import Served


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    return Reference(save_tiny(tmp_path_factory.mktemp("idefics3")))


@pytest.fixture(scope="session")
def served(reference):
    return Served(reference.folder)


@pytest.fixture
def site():
    with serving_site() as one:
        yield one
