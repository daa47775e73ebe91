"""/v1/completions. A chunk and a whole reply have the same choice, built by the same code."""

from tokenbus.gateway import limits
from tokenbus.gateway.api.common import logprobs, normalize
from tokenbus.gateway.api.common.options import GenerateBody
from tokenbus.gateway.api.openai.render import ChoiceRenderer
from tokenbus.gateway.dispatch.state import Delta
from tokenbus.gateway.http import sse
from tokenbus.gateway.http.json_body import Json
from tokenbus.schemas.requests import GenerateReqInput

DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerateBody, kw_only=True):
    prompt: str | list[str | limits.TokenId | list[limits.TokenId]]
    logprobs: limits.TopLogprobs | None = None
    add_special_tokens: bool = True

    def translate(self, route: str) -> GenerateReqInput:
        prompts = normalize.raw_prompts(self.prompt, "prompt", add_special_tokens=self.add_special_tokens)
        default = max(DEFAULT_MAX_TOKENS, self.min_tokens)
        return self.request(route, prompts, top_logprobs=self.logprobs, default_max_tokens=default)


class CompletionRenderer(ChoiceRenderer):
    ID_PREFIX = "cmpl-"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def event(self, delta: Delta) -> bytes:
        return sse.event(self._chunk(delta.sample, self._text_choice(delta)))

    def whole(self, deltas: list[Delta]) -> object:
        return self._whole([self._text_choice(delta) for delta in deltas])

    def _text_choice(self, delta: Delta) -> Json:
        choice = self._choice(delta, "text", "".join(delta.texts))
        echoed = None
        if delta.offset == 0:
            choice |= self._about_prompt(delta.sample, self._view.prompt_logprobs)
            if self._view.echo:
                echoed = self._state.prompt_of(delta.sample).text or ""
                choice["text"] = echoed + choice["text"]
        if self._top_logprobs is not None:
            choice["logprobs"] = self._logprobs(delta, echoed, self._top_logprobs)
        return choice

    def _logprobs(self, delta: Delta, echoed: str | None, top: int) -> Json:
        sample, positions, offsets = delta.sample, delta.logprobs, []
        if echoed is not None:
            positions = sample.prompt_logprobs + positions
            offsets = logprobs.offsets_in(echoed, sample.prompt_logprobs)
            sample.memo = len(echoed)
        for position in delta.logprobs:
            offsets.append(sample.memo)  # the length of its text so far
            if not position.skipped:
                sample.memo += logprobs.characters(position.token.piece or b"")
        return logprobs.legacy_logprobs(positions, offsets, top, self._name)
