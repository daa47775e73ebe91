from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.testclient import TestClient

from tests.gateway.stand import CARD
from tokenbus.gateway.api.common.model_list import ModelListRoutes


@pytest.mark.parametrize(
    ("query", "names", "more"),
    [
        ("", "abcd", False),
        ("limit=2", "ab", True),
        ("limit=2&after_id=b", "cd", False),
        ("limit=2&before_id=d", "bc", True),
        ("before_id=b", "a", False),
    ],
)
def test_the_list_is_paged_as_anthropics_is(query, names, more):
    adapters = Mock(loaded=Mock(adapters=[]))
    models = [SimpleNamespace(card=replace(CARD, name=name), adapters=adapters) for name in "abcd"]
    page = TestClient(Starlette(routes=ModelListRoutes(models).routes())).get(f"/v1/models?{query}").json()
    assert "".join(model["id"] for model in page["data"]) == names
    assert (page["first_id"], page["last_id"], page["has_more"]) == (names[0], names[-1], more)
