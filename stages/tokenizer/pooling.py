"""Turns the groups of a pooling request into jobs, as the model's own library would encode them."""

from collections import Counter
from typing import Literal

from tokenizers import Encoding, Tokenizer, normalizers

from tokenbus.schemas.base import Message
from tokenbus.schemas.ids import SAMPLE_ID_SPACE, sample_id
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.pooling import EmbeddingReqInput, InputGroup, TextPair, TokenizedEmbeddingReqInput
from tokenbus.schemas.requests import PromptInfo
from tokenbus.stages.model.pooling_config import PoolingConfig
from tokenbus.stages.tokenizer.prompts import CHARACTERS_PER_TOKEN, CUT_SLACK
from tokenbus.stages.tokenizer.validation import Refusal, check_ids, too_long

TRUNCATE = "truncate_prompt_tokens"


class PoolingEncoder:
    def __init__(self, tokenizer: Tokenizer, card: ModelCard, pooler: PoolingConfig) -> None:
        self._card, self._pooler = card, pooler
        added = tokenizer.get_added_tokens_decoder()
        self._special_ids = {token_id for token_id, token in added.items() if token.special}
        self._separators = {added[one].content for one in tokenizer.encode("", "").ids if one in added}
        self._tokenizer = tokenizer
        if pooler.lower_case:
            self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
            steps = [normalizers.Lowercase(), self._tokenizer.normalizer]
            self._tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def jobs(self, request: EmbeddingReqInput) -> tuple[list[PromptInfo], list[Message]]:
        if not 0 < len(request.prompts) <= SAMPLE_ID_SPACE or not all(
            group.inputs for group in request.prompts
        ):
            raise Refusal("The request has no inputs.", "input")
        self._check_dimensions(request.pooling.dimensions)
        jobs = [self._job(request, index, group) for index, group in enumerate(request.prompts)]
        return [PromptInfo(num_tokens=job.num_tokens) for job in jobs], [*jobs]

    def _job(self, request: EmbeddingReqInput, index: int, group: InputGroup) -> TokenizedEmbeddingReqInput:
        prompt = self._prompt(group)
        given = [one for one in group.inputs if isinstance(one, list)]
        type_ids = None
        if given:
            if len(given) < len(group.inputs):
                raise Refusal("A request holds either texts or token ids, not both.", group.param)
            if group.prompt_name is not None:
                raise Refusal("A prompt cannot be put before token ids.", "prompt_name")
            prompt, inputs = "", [self._cut_ids(request, ids) for ids in given]
        else:
            inputs, type_ids = self._encode(request, group, prompt)
        for position, ids in enumerate(inputs, group.start):
            if not ids:
                raise Refusal(f"Item {position} of `{group.param}` is empty: it has no tokens.", group.param)
            if len(ids) > self._card.max_model_len:
                raise self._too_long(str(len(ids)), group, position)
            check_ids(ids, self._card.vocab_size, group.param)
        return TokenizedEmbeddingReqInput(
            rid=sample_id(request.rid, index),
            route=request.route,
            inputs=inputs,
            type_ids=type_ids,
            pool_from=self._prompt_length(request, prompt),
            pooling=request.pooling,
            priority=request.priority,
            tenant=request.tenant,
            subqueue=request.subqueue,
            received_time=request.received_time,
        )

    def _encode(
        self, request: EmbeddingReqInput, group: InputGroup, prompt: str
    ) -> tuple[list[list[int]], list[list[int]] | None]:
        texts: list[str | tuple[str, str]] = []
        for position, one in enumerate(group.inputs, group.start):
            parts = [prompt + one.query, one.document] if isinstance(one, TextPair) else [f"{prompt}{one}"]
            first, *second = (self._bounded(part, request, group, position) for part in parts)
            texts.append((self._as_text(first), self._as_text(second[0])) if second else first)
        pairs = any(isinstance(text, tuple) for text in texts)
        limit, special = self._limit(request), request.add_special_tokens
        added = self._tokenizer.num_special_tokens_to_add(pairs) if special else 0
        if limit is not None and limit <= added:
            raise Refusal(f"`{TRUNCATE}` must be more than the model's {added} special tokens.", TRUNCATE)
        inputs, type_ids = [], []
        for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=special):
            ids, types = encoding.ids, encoding.type_ids
            if limit is not None and len(ids) > limit:
                kept = kept_positions(encoding, limit, request.truncation_side)
                ids, types = [ids[at] for at in kept], [types[at] for at in kept]
            inputs.append(ids)
            type_ids.append(types)
        return inputs, type_ids if pairs else None

    def _as_text(self, text: str) -> str:
        """Breaks the tokens that frame a pair with a space, so that neither half can pose as the other."""
        for token in self._separators:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def _bounded(self, text: str, request: EmbeddingReqInput, group: InputGroup, position: int) -> str:
        """As much of a text as could matter, so that the length limit bounds what it costs to encode."""
        limit = self._card.max_model_len
        size = (limit + CUT_SLACK) * CHARACTERS_PER_TOKEN
        while size < len(text):
            part = text[:size] if request.truncation_side == "right" else text[-size:]
            if len(self._tokenizer.encode_batch_fast([part])[0]) > limit + CUT_SLACK:
                if request.truncate is None:
                    raise self._too_long(f"more than {limit}", group, position)
                return part
            size *= 2
        return text

    def _cut_ids(self, request: EmbeddingReqInput, ids: list[int]) -> list[int]:
        if (limit := self._limit(request)) is None:
            return ids
        return ids[:limit] if request.truncation_side == "right" else ids[-limit:]

    def _limit(self, request: EmbeddingReqInput) -> int | None:
        most = self._card.max_model_len
        if request.truncate is not None and request.truncate != -1 and not 0 < request.truncate <= most:
            raise Refusal(f"`{TRUNCATE}` must be from 1 to the model's limit, {most}, or -1.", TRUNCATE)
        return most if request.truncate == -1 else request.truncate

    def _prompt(self, group: InputGroup) -> str:
        prompts, name = self._pooler.prompts, group.prompt_name or self._pooler.default_prompt
        if name is not None and name not in prompts:
            known = ", ".join(f"`{one}`" for one in prompts) or "none"
            raise Refusal(f"The model has no prompt named `{name:.80}`. It has {known}.", "prompt_name")
        return "" if name is None else prompts[name]

    def _prompt_length(self, request: EmbeddingReqInput, prompt: str) -> int:
        if self._pooler.pools_prompt or not prompt:
            return 0
        ids = self._tokenizer.encode(prompt, add_special_tokens=request.add_special_tokens).ids
        return len(ids) - (bool(ids) and ids[-1] in self._special_ids)

    def _check_dimensions(self, wanted: int | None) -> None:
        width, listed = self._pooler.width, self._pooler.dimensions
        if wanted is None:
            return
        if self._pooler.labels:
            raise Refusal("`dimensions` is for embeddings, and this model is a classifier.", "dimensions")
        if not 0 < wanted <= width or (listed and wanted not in (*listed, width)):
            allowed = f"one of {', '.join(map(str, listed))}" if listed else f"from 1 to {width}"
            raise Refusal(f"`dimensions` must be {allowed} for this model.", "dimensions")

    def _too_long(self, count: str, group: InputGroup, position: int) -> Refusal:
        asked = f"{count} for item {position} of `{group.param}`. Shorten it, or set `{TRUNCATE}` to -1"
        return too_long(self._card.max_model_len, asked, group.param)


def kept_positions(encoding: Encoding, limit: int, side: Literal["left", "right"]) -> list[int]:
    """Cuts a text or pair to `limit`, but keeps the model's special tokens, which must be fewer than that.

    The tokenizers library gives the same. But it also builds every combination of the parts that it drops,
    which takes seconds for one long pair and a small limit.
    """
    owners: list[int | None] = encoding.sequence_ids  # None for an added token
    counts = Counter(owners)
    room = limit - counts[None]
    shorter, longer = sorted((0, 1), key=counts.__getitem__)
    left: dict[int | None, int] = {None: counts[None], shorter: min(counts[shorter], room // 2)}
    left[longer] = room - left[shorter]
    kept = []
    for position in range(len(owners))[:: 1 if side == "right" else -1]:
        if left[owners[position]]:
            left[owners[position]] -= 1
            kept.append(position)
    return sorted(kept)
