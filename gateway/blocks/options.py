"""Chat's options, for a dialect that spells some of them in its own way and has one choice."""

from typing import Any

from msgspec.structs import replace

from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.openai.options import GenerateBody
from tokenbus.schemas.requests import ChatPrompt, GenerateReqInput, OutputFormat


class TurnBody(GenerateBody, kw_only=True):
    chat_template_kwargs: dict[str, Any] = {}

    def turn(
        self, route: str, prompt: ChatPrompt, output_format: OutputFormat | None, top_logprobs: int | None
    ) -> GenerateReqInput:
        """Agents ask for one large `max_tokens` however full the context is, so it is cut to fit."""
        asked = {"n": self.n > 1, "echo": self.echo, "prompt_logprobs": self.prompt_logprobs is not None}
        for name, is_asked in asked.items():
            if is_asked:
                raise unsupported(name, "other values than the default")
        request = self.request(route, [prompt], top_logprobs=top_logprobs, default_max_tokens=None)
        other = request.options.output_format
        if other is not None and output_format is not None:
            raise invalid(other.param, f"it cannot be combined with `{output_format.param}`")
        options = replace(request.options, output_format=output_format or other, fit_context=True)
        return replace(request, options=options)
