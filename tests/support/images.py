"""A tiny Idefics3 with random weights, pictures to show it, and what transformers makes of both."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.stages.executor.harness import SHAPE
from tests.stages.tokenizer.models import THINK_TOKENS, write_model
from tokenbus.schemas.images import ImageFile
from tokenbus.schemas.requests import ChatPrompt
from tokenbus.stages.executor.weights import DummyWeights

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE, TILE_TOKENS, CONTEXT = 384, 16, 4096
"""Three such tiles are too large for a message, so they go through the Object Store."""
SPECIAL = (
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
)
PLACEHOLDER = 258
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}{# </think> #}"
)
"""Like SmolVLM's first one, it writes nothing for a content that is a string."""
PROCESSOR = {
    "size": {"longest_edge": 2 * TILE},
    "max_image_size": {"longest_edge": TILE},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.2, 0.25],
}


def picture(seed, size=(90, 70), mode="RGB"):
    """Blotches, which every resize changes."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).convert(mode)


def file_of(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def png_that_claims(width, height):
    data = file_of(Image.new("L", (4, 4)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def url_of(image):
    return f"data:image/png;base64,{base64_of(image)}"


def parts_of(content):
    """Each item is a text or a picture."""
    return [{"type": "text", "text": one} if isinstance(one, str) else {"type": "image"} for one in content]


def chat_of(*content, **options):
    """As the tokenizer gets it."""
    files = [one if isinstance(one, bytes) else file_of(one) for one in content if not isinstance(one, str)]
    images = [ImageFile(param="messages", data=data, **options) for data in files]
    return ChatPrompt(messages=[{"role": "user", "content": parts_of(content)}], images=images)


class Reference:
    def __init__(self, folder, dtype=torch.float64):
        self.folder = folder
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.processor = transformers.Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(folder),
            tokenizer,
            json.loads((folder / "processor_config.json").read_text())["image_seq_len"],
            tokenizer.chat_template,
        )
        self._dtype, self._model = dtype, None

    def inputs(self, *content, **options):
        messages = [{"role": "user", "content": parts_of(content)}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [[one for one in content if not isinstance(one, str)]]
        return self.processor(images, text, return_tensors="pt", add_special_tokens=False, **options)

    @torch.no_grad()
    def logprobs(self, content, tokens, **options):
        """Of every token, at each position of a reply."""
        kind = transformers.Idefics3ForConditionalGeneration
        self._model = self._model or kind.from_pretrained(self.folder, dtype=self._dtype)
        inputs = self.inputs(*content, **options)
        ids = torch.cat([inputs.input_ids, torch.tensor([tokens[:-1]], dtype=torch.long)], 1)
        logits = self._model(input_ids=ids, pixel_values=inputs.pixel_values).logits
        return logits[0, -len(tokens) :].log_softmax(-1)

    def check(self, content, tokens, logprobs=None, tolerance=1e-4, **options):
        """That those are the greedy reply."""
        best = self.logprobs(content, tokens, **options).max(-1)
        assert tokens == best.indices.tolist()
        if logprobs is not None:
            np.testing.assert_allclose(logprobs, best.values, atol=tolerance)


def save_tiny(folder):
    write_model(folder, TEMPLATE, added=THINK_TOKENS, special=SPECIAL)
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE})
    )
    size = PLACEHOLDER + len(SPECIAL) + len(THINK_TOKENS)
    text = SHAPE | {"model_type": "llama", "vocab_size": size, "max_position_embeddings": CONTEXT}
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=text,
        vision_config=tower | {"image_size": TILE, "patch_size": TILE // 8},
        image_token_id=PLACEHOLDER,
        pad_token_id=None,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    weights = DummyWeights(torch.device("cpu"), torch.float32)
    for name, parameter in model.named_parameters():
        scale = 0.05 if "patch_embedding" in name else 1  # or the positions would count for nothing
        parameter.data.copy_(weights.get(name, *parameter.shape) * scale)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": TILE_TOKENS}))
    return folder
