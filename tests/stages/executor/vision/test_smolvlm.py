"""The real SmolVLM against transformers, on one tile."""

import torch
from PIL import Image, ImageDraw

from tests.stages.executor.harness import make_job, run
from tests.stages.tokenizer.models import Served
from tests.support.images import SMOLVLM, Reference, chat_of
from tokenbus.infra.settings import Settings
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.loader import load_engine
from tokenbus.stages.model.checkpoint import fetch


def test_it_matches_transformers_and_sees_the_picture():
    settings = Settings(
        model=SMOLVLM, device="cpu", dtype="float32", num_gpu_blocks_override=16, max_model_len=256
    )
    served = Served(folder := fetch(settings, weights=True), max_model_len=256)
    ImageDraw.Draw(image := Image.new("RGB", (300, 200), "white")).ellipse((80, 30, 220, 170), "red")
    asked = [image, "What color is the circle? Answer in one word."]
    prompt = served.job(chat_of(*asked, low_detail=True))
    job = make_job(
        prompt.input_ids, 3, sampling={"temperature": 0}, tiles=prompt.tiles, logprobs=LogprobParams()
    )

    [result] = run(
        load_engine(settings, served.card, folder, served.vocab, name="", progress=lambda _: None), [job]
    )
    assert "red" in served.text(result.tokens).lower()
    logprobs = [at.token.logprob for at in result.logprobs]
    Reference(folder, torch.float32).check(asked, result.tokens, logprobs, 1e-3, do_image_splitting=False)
