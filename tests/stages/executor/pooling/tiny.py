"""Tiny random models with a real tokenizer, and their tokenizer and engine joined without a bus."""

import json

import numpy as np
import torch
import transformers

from tests.support.pooling import EMBEDDER
from tests.support.servers import MODEL
from tokenbus.gateway.api.pooling.protocol import grouped
from tokenbus.infra.settings import Settings
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.pooling import EmbeddingReqInput, PoolingParams
from tokenbus.stages.executor.pooling.loader import prepare_pooling_engine
from tokenbus.stages.executor.sharing.sharing import UNSHARED
from tokenbus.stages.model.checkpoint import fetch
from tokenbus.stages.model.config import load_card
from tokenbus.stages.model.pooling_config import read_pooling_config
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.tokenizer.stage import Tokenizer

SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def save(folder, architecture, **config):
    """Decoders get SmolLM2's tokenizer, and encoders BERT's."""
    kind = getattr(transformers, architecture)
    decoder = architecture.startswith(("Llama", "Qwen"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        fetch(Settings(model=MODEL if decoder else EMBEDDER), weights=False)
    )
    tokenizer.chat_template = None
    shape = SHAPE | ({"num_key_value_heads": 1, "head_dim": 8} if decoder else {"pad_token_id": 0})
    torch.manual_seed(0)
    model = kind(kind.config_class(vocab_size=len(tokenizer), initializer_range=0.3, **shape | config))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Served:
    def __init__(self, folder, sharing=UNSHARED, **flags):
        settings = Settings(model=str(folder), **{"dtype": "float32"} | flags)
        vocab = Vocab.load(folder)
        self.card = load_card(settings, folder, vocab)
        self._tokenizer = Tokenizer(settings, folder, vocab, self.card)
        self._batches = []
        pooler = read_pooling_config(settings, folder)
        self._engine = prepare_pooling_engine(settings, pooler, folder, print, sharing)(
            "it", self._batches.append
        )

    def __call__(self, inputs, prompt_name=None, **params):
        """The vectors, or the tokenizer's refusal."""
        request = EmbeddingReqInput(
            rid=new_request_id(),
            route="route",
            prompts=grouped(inputs, "input", prompt_name),
            pooling=PoolingParams(**params),
            received_time=0,
        )
        verdict, *jobs = self._tokenizer.handle(request)
        if verdict.failure:
            return verdict.failure
        [job] = jobs
        self._engine.add(job, 1)
        while self._engine.busy:
            self._engine.step()
        return np.frombuffer(self._batches.pop().vectors[0], "<f4").reshape(len(inputs), -1)
