"""What the pooling routes' bodies share: their options, and the forms that inputs come in."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.inbound.labels import Label
from tokenbus.gateway.inbound.normalize import agreed, raw_prompts
from tokenbus.gateway.limits import MAX_BODY_BYTES, MAX_PROMPTS, Name, Priority, TokenId
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.pooling import Input, PoolingParams, TextPair
from tokenbus.schemas.requests import TextPrompt, TokenPrompt

Inputs = str | list[str | TokenId | list[TokenId]]

_UNSET: tuple[object, ...] = (False, "", [], {})
# Options of vLLM, SGLang or Cohere that we lack, each with the values that ask for nothing.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "embed_dtype": ("float32",),
    "embedding_add_special_tokens": (),
    "embedding_truncate": ("NONE",),
    "endianness": ("native", "little"),
} | dict.fromkeys(
    (
        "audio_data",
        "background",
        "chat_template_kwargs",
        "decision_layout",
        "embed_override_token_id",
        "embed_overrides",
        "embedding_max_tokens",
        "image_data",
        "input_embeds",
        "input_type",
        "instruct",
        "instruction",
        "is_cross_encoder_request",
        "item_embed_overrides",
        "lora_path",
        "lora_id",
        "max_chunks_per_doc",
        "max_tokens_per_doc",
        "max_tokens_per_query",
        "messages",
        "mm_processor_kwargs",
        "multi_item_delimiter_indices",
        "no_logs",
        "positional_embed_overrides",
        "query_embed_overrides",
        "rank_fields",
        "resumable",
        "return_pooled_hidden_states",
        "return_prompt_token_ids",
        "score_extraction_token",
        "score_extraction_token_id",
        "stream",
        "token_indices_to_pool",
        "video_data",
    ),
    _UNSET,
)


class PoolingBody(Struct, kw_only=True):
    dimensions: Annotated[int, Meta(ge=1, le=INT32_MAX)] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=INT32_MAX)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    prompt_name: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    priority: Priority = 0
    rid: Name | list[Name] | None = None
    request_id: Name | None = None

    def params(self, activation: bool | None = None) -> PoolingParams:
        """`activation` is the route's default."""
        names = ("use_activation", "normalize", "activation")
        given = agreed({name: getattr(self, name) for name in names})
        return PoolingParams(dimensions=self.dimensions, activation=given[1] if given else activation)

    def labels(self, count: int) -> list[Label]:
        """Each names the whole request, since a reply has all of its vectors or none."""
        if isinstance(self.rid, list) and len(self.rid) != count:
            raise invalid("rid", f"the list has {len(self.rid)} entries, and there are {count} inputs")
        names = [self.request_id, *(self.rid if isinstance(self.rid, list) else [self.rid])]
        return [Label(name) for name in names if name]


def refuse_unsupported(fields: Mapping[str, object]) -> None:
    for name, value in fields.items():
        if name in _HARMLESS and value not in _HARMLESS[name]:
            raise unsupported(name)


def inputs_of(given: str | Sequence[str | int | list[int]], param: str) -> list[Input]:
    """A string or a flat list of ids is one input, and a list of those is a batch."""
    if not isinstance(given, str) and not given:
        raise invalid(param, "the list is empty")
    prompts = raw_prompts(given, param, add_special_tokens=True)
    texts: list[Input] = [one.text for one in prompts if isinstance(one, TextPrompt)]
    ids: list[Input] = [one.token_ids for one in prompts if isinstance(one, TokenPrompt)]
    if texts and ids:
        raise invalid(param, "a list holds either texts or lists of token ids, not both")
    return texts or ids


def size_of(one: Input) -> int:
    """In characters, or about as many as its ids stand for."""
    if isinstance(one, TextPair):
        return len(one.query) + len(one.document)
    return len(one) if isinstance(one, str) else 4 * len(one)


def check_repeats(query: Input, count: int, param: str) -> None:
    """A query is sent with each of the items in `param`, so a small body could become a huge message."""
    if not 0 < count <= MAX_PROMPTS:
        raise invalid(param, f"it must have from 1 to {MAX_PROMPTS} entries")
    if size_of(query) * count > MAX_BODY_BYTES:
        raise invalid(param, f"with the query before each, they exceed {MAX_BODY_BYTES // 2**20} MiB")
