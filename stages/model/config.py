"""The model config: builds the ModelCard from a model's folder and the flags, without transformers.

Every stage builds its own card, so the card must depend on nothing else.
"""

from pathlib import Path
from typing import Any

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import ModelCard
from tokenbus.stages.formats import FORMATS, choose
from tokenbus.stages.model.files import chat_templates, model_templates, named_tokens, read_json
from tokenbus.stages.model.pooling_config import PoolingConfig, read_pooling_config
from tokenbus.stages.model.thinking_markers import load_markers
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.multimodal.registry import read_vision

LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
WIDTH_KEYS = ("word_embed_proj_dim", "hidden_size", "n_embd", "d_model")
UNSTATED = {"gemma3_text": {"max_position_embeddings": 131072}}
"""Defaults of transformers that published configs leave out."""


def load_card(settings: Settings, folder: Path, vocab: Vocab) -> ModelCard:
    config = read_json(folder / "config.json")
    config = config | (config.get("text_config") or {})
    config = UNSTATED.get(config.get("model_type", ""), {}) | config
    if (pooler := read_pooling_config(settings, folder)) is not None:
        return _pooling_card(settings, config, vocab, pooler)
    own = "\n".join(model_templates(folder).values())
    served = "\n".join(chat_templates(settings, folder).values())
    tool_format = choose(settings.tool_call_parser, served)
    return ModelCard(
        name=settings.served_name,
        source=settings.model,
        vocab_size=config.get("vocab_size", len(vocab.pieces)),
        max_model_len=_max_model_len(settings.max_model_len, config),
        eos_token_ids=_eos_token_ids(folder, config, vocab, tool_format),
        markers=load_markers(settings, vocab, own + served, tool_format),
        tool_format=tool_format,
        vision=read_vision(settings, folder, read_json(folder / "config.json")),
        hidden_size=next((config[key] for key in WIDTH_KEYS if config.get(key)), 0),
    )


def _pooling_card(
    settings: Settings, config: dict[str, Any], vocab: Vocab, pooler: PoolingConfig
) -> ModelCard:
    """The default length is the one the model was made for. The flag may raise it to all of its positions."""
    if positions := config.get(LENGTH_KEYS[0]):
        config = config | {LENGTH_KEYS[0]: positions - pooler.unused_positions}
    length = settings.max_model_len
    if length is None and pooler.max_length:
        has_limit = any(config.get(key) for key in LENGTH_KEYS)
        length = min(pooler.max_length, _max_model_len(None, config)) if has_limit else pooler.max_length
    return ModelCard(
        name=settings.served_name,
        source=settings.model,
        vocab_size=config.get("vocab_size", len(vocab.pieces)),
        max_model_len=_max_model_len(length, config),
        eos_token_ids=(),
        markers=None,
        tool_format=None,
        tasks=pooler.tasks,
        labels=pooler.labels,
        prompt_names=tuple(name for name, prompt in pooler.prompts.items() if prompt),
    )


def _max_model_len(wanted: int | None, config: dict[str, Any]) -> int:
    limit: int | None = next((config[key] for key in LENGTH_KEYS if config.get(key)), None)
    if limit is not None:
        limit = _scaled_length(limit, config)
    if wanted is None:
        if limit is None:
            raise StartupError("The model's config.json gives no context length. Set --max-model-len.")
        return limit
    if wanted < 1:
        raise StartupError(f"--max-model-len must be positive, not {wanted}.")
    if limit is not None and wanted > limit:
        raise StartupError(
            f"--max-model-len {wanted} is more than the model's {limit} tokens. "
            "Lower it, or add RoPE scaling with --hf-overrides."
        )
    return wanted


def _scaled_length(length: int, config: dict[str, Any]) -> int:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
    if kind == "yarn" and factor:
        return int((rope.get("original_max_position_embeddings") or length) * factor)
    if kind in ("linear", "dynamic") and factor and not config.get("model_type", "").startswith("gemma"):
        return int(length * factor)
    return length  # Llama 3, LongRoPE and Gemma state the length after scaling.


def _eos_token_ids(
    folder: Path, config: dict[str, Any], vocab: Vocab, tool_format: str | None
) -> tuple[int, ...]:
    found: list[int | None] = []
    # A vision model's own config may name more than its decoder's does.
    for source in (read_json(folder / "generation_config.json"), config, read_json(folder / "config.json")):
        ids = source.get("eos_token_id")
        found += ids if isinstance(ids, list) else [ids]
    if text := named_tokens(folder).get("eos_token"):
        found.append(vocab.tokenizer.token_to_id(text))
    found += map(vocab.tokenizer.token_to_id, FORMATS[tool_format].stops if tool_format else ())
    size = config.get("vocab_size", len(vocab.pieces))
    return tuple(dict.fromkeys(token for token in found if token is not None and 0 <= token < size))
