"""Which model takes a request that names none."""

from itertools import permutations
from types import SimpleNamespace

from msgspec.structs import replace

from tests.gateway.stand import CARD
from tokenbus.gateway.models.registry import ModelRegistry

TASKS = {
    "a-embedder": ("embed", "score"),
    "b-embedder": ("embed", "score"),
    "cross-encoder": ("classify", "score"),
    "sentiment": ("classify",),
}


def serving(own, *others):
    def pipeline(name):
        return SimpleNamespace(card=replace(CARD, name=name, tasks=TASKS.get(name, ("generate",))))

    models = ModelRegistry(pipeline(own))
    for name in others:
        models.add(pipeline(name))
    return models


def chosen(models, *tasks):
    return [models.named(None, task).card.name for task in tasks]


def test_the_choice_suits_the_task_whichever_model_came_first():
    for order in permutations(TASKS):
        models = serving("chat", *order)
        assert chosen(models, "embed", "score", "classify") == ["a-embedder", "cross-encoder", "sentiment"]
        assert [one.card.name for one in models] == ["chat", *TASKS]


def test_the_gateways_own_model_keeps_all_that_it_can_do():
    models = serving("b-embedder", "a-embedder", "cross-encoder")
    assert chosen(models, "embed", "score", "classify") == ["b-embedder", "b-embedder", "cross-encoder"]
