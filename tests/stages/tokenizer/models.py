"""Weightless models for the tokenizer's tests: two real ones, and small likenesses of other families."""

import functools
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from tokenbus.infra.settings import Settings
from tokenbus.schemas.requests import ChatPrompt, GenerateOptions, GenerateReqInput
from tokenbus.stages.model.checkpoint import fetch
from tokenbus.stages.model.config import load_card
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.tokenizer import stage

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
RID = "0123456789abcdef01234567"
MARKER_FLAGS = {
    "reasoning_start": "<think>",
    "reasoning_end": "</think>",
    "reasoning_force": " Time is up.\n</think>",
    "tool_call_start": "<tool_call>",
}
THINK_TOKENS = ["<think>", "</think>"]
CALL_TOKENS = ["<tool_call>", "</tool_call>"]
R1_CALLS = "<\uff5ctool▁calls▁begin\uff5c>"

CHATML = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
PLAIN = CHATML + "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
OPENING = CHATML + "{% if add_generation_prompt %}<s>assistant\n<think>\n{% endif %}"
# The model opens the block, and a switch closes it beforehand.
QWEN3 = (
    "{% if tools %}<s>system\n{{ tools | tojson }} Answer in <tool_call> tags.</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.arguments | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
# The template opens the block, has no switch, and takes arguments as a string.
R1 = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}{{ '" + R1_CALLS + "' + c.function.arguments }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
)
# Calls are XML, and the switch edits the user's message too.
GLM = (
    "{% if tools %}<tool_call>name<arg_key>key</arg_key></tool_call>{% endif %}"
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}"
    "{% if m.role == 'user' and enable_thinking is false %}/nothink{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
LLAMA3 = (
    '{% if tools %}{{ tools | tojson }} Reply with "name" and "parameters".{% endif %}'
    "{% for m in messages %}<|start_header_id|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant\n{% endif %}"
)


def write_model(folder, template=PLAIN, added=(), special=(), config=None, generation=None):
    """A tokenizer of single bytes, with BOS `<s>` (256) and EOS `</s>` (257), under 300 logits."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: rank for rank, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {"vocab_size": 300, "max_position_embeddings": 1024, **(config or {})},
        "generation_config.json": generation or {},
        "tokenizer_config.json": {
            "bos_token": {"__type": "AddedToken", "content": "<s>"},
            "eos_token": "</s>",
            "chat_template": template,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@functools.cache
def hub_folder(name):
    return fetch(Settings(model=name), weights=False)


load_vocab = functools.cache(Vocab.load)


def card_of(folder, **flags):
    return load_card(Settings(**flags), folder, load_vocab(folder))


def chat(*turns, **fields):
    """Each turn is a message, or a user's text."""
    messages = [{"role": "user", "content": turn} if isinstance(turn, str) else turn for turn in turns]
    return ChatPrompt(messages=messages, **fields)


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


class Served:
    """A model's tokenizer stage."""

    def __init__(self, folder, **flags):
        self.folder, self.vocab, self.card = folder, load_vocab(folder), card_of(folder, **flags)
        self.stage = stage.Tokenizer(Settings(**flags), folder, self.vocab, self.card)

    def handle(self, *prompts, **options):
        return self.stage.handle(self.request(*prompts, **options))

    def request(self, *prompts, n=1, return_prompts=False, tenant="", **options):
        return GenerateReqInput(
            rid=RID,
            route="route",
            prompts=list(prompts),
            n=n,
            seed=7,
            options=GenerateOptions(**options),
            return_prompts=return_prompts,
            tenant=tenant,
            received_time=0.0,
        )

    def job(self, prompt, **options):
        verdict, *jobs = self.handle(prompt, **options)
        assert verdict.failure is None
        return jobs[0]

    def refusal(self, *prompts, **options):
        (verdict,) = self.handle(*prompts, **options)
        assert verdict.failure.status == 400
        return verdict.failure

    def ids(self, text):
        return self.vocab.tokenizer.encode(text, add_special_tokens=False).ids

    def text(self, ids):
        return self.vocab.tokenizer.decode(list(ids), skip_special_tokens=False)

    def rendered(self, prompt, **options):
        return self.text(self.job(prompt, **options).input_ids)
