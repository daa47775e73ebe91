"""An adapter on the language model of a model that sees."""

import pytest
import torch
from transformers import Idefics3ForConditionalGeneration

from tests.stages.executor.harness import DEVICE, make_job, run
from tests.stages.executor.lora.adapters import save_adapter
from tests.stages.tokenizer.models import Served
from tests.support.images import Reference, chat_of, picture, save_tiny
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.loader import load_engine


def test_it_matches_peft_and_one_of_the_vision_tower_is_refused(tmp_path):
    (folder := tmp_path / "model").mkdir()
    reference, served = Reference(save_tiny(folder)), Served(folder)
    base = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    model = save_adapter(base, tmp_path / "text", target_modules=r".*text_model.*_proj")
    save_adapter(base, tmp_path / "tower", target_modules=["q_proj"])

    def engine_with(name):
        lora = {"enable_lora": True, "lora_modules": {name: str(tmp_path / name)}}
        settings = Settings(
            device=DEVICE, dtype="float32", max_num_seqs=2, num_gpu_blocks_override=256, **lora
        )
        return load_engine(settings, served.card, folder, served.vocab, name="test", progress=lambda _: None)

    content, engine = ("Look:", picture(0)), engine_with("text")
    job, inputs = served.job(chat_of(*content)), reference.inputs(*content)
    fields = {"tiles": job.tiles, "logprobs": LogprobParams(), "adapter": engine.worker.adapters.named[0]}
    [result] = run(engine, [make_job(job.input_ids, 1, **fields)])
    exact = model(input_ids=inputs.input_ids, pixel_values=inputs.pixel_values).logits[0, -1].log_softmax(0)
    assert result.logprobs[0].token.logprob == pytest.approx(exact[result.tokens[0]].item(), abs=2e-3)
    with pytest.raises(StartupError, match=r"vision_model.* outside the language model"):
        engine_with("tower")
