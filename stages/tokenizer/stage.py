"""Answers each request with one verdict, and with a job for each prompt if it accepts them all.

It keeps nothing between requests but compiled grammars, and no request makes it raise. Several threads may
use it at once.
"""

import logging
from pathlib import Path

from msgspec.structs import replace

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.base import Failure, Message
from tokenbus.schemas.ids import SAMPLE_ID_SPACE, sample_id, sample_seed
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import TextParams
from tokenbus.schemas.pooling import EmbeddingReqInput
from tokenbus.schemas.requests import (
    ChatPrompt,
    EmbedsPrompt,
    GenerateOptions,
    GenerateReqInput,
    Prompt,
    PromptInfo,
    Sample,
    TokenizedGenerateReqInput,
    TokenizeReqInput,
    TokenizerVerdict,
    images_of,
)
from tokenbus.stages.formats import FORMATS, ToolFormat
from tokenbus.stages.model.files import chat_templates
from tokenbus.stages.model.generation_config import generation_defaults
from tokenbus.stages.model.pooling_config import read_pooling_config
from tokenbus.stages.model.vocab import Vocab, prompt_tokenizer
from tokenbus.stages.tokenizer.chat_template import ChatRenderer
from tokenbus.stages.tokenizer.multimodal import ImageInputs
from tokenbus.stages.tokenizer.pooling import PoolingEncoder
from tokenbus.stages.tokenizer.prompts import EncodedPrompt, PromptEncoder, param_of
from tokenbus.stages.tokenizer.sampling_params import (
    default_params,
    logprob_params,
    sampling_params,
    stop_params,
)
from tokenbus.stages.tokenizer.structured_output import (
    JSON_KINDS,
    Constraint,
    ConstraintBuilder,
    callable_functions,
)
from tokenbus.stages.tokenizer.thinking_budget import ThinkingBudgets
from tokenbus.stages.tokenizer.validation import Refusal, blaming, check_reply_size

logger = logging.getLogger(__name__)

MAX_COUNTED_TOKENS = 1 << 20
"""Clients tokenize a text to learn by how much it is too long, so the context is not the limit there."""


class Tokenizer:
    def __init__(self, settings: Settings, folder: Path, vocab: Vocab, card: ModelCard) -> None:
        form = FORMATS[card.tool_format] if card.tool_format else None
        tokenizer, tokens = prompt_tokenizer(folder, vocab)
        self._images = ImageInputs(card.vision, tokenizer, settings.max_image_pixels) if card.vision else None
        chats = ChatRenderer(chat_templates(settings, folder), tokens, form, self._images)
        if taken := chats.reserved(settings.default_chat_template_kwargs):
            raise StartupError(f"--default-chat-template-kwargs cannot set {taken}. Leave that out.")
        self._card = card
        self._form = form
        defaults = generation_defaults(settings, folder)
        self._defaults = default_params(defaults, folder)
        self._max_new_tokens: int | None = defaults.get("max_new_tokens")
        self._logprobs_mode = settings.logprobs_mode
        self._prompts = PromptEncoder(tokenizer, card, chats, self._images)
        self._budgets = ThinkingBudgets(settings, card.markers, form)
        self._constraints = ConstraintBuilder(vocab, card, form)
        pooler = read_pooling_config(settings, folder)
        self._pooling = PoolingEncoder(tokenizer, card, pooler) if pooler else None

    def handle(self, message: Message) -> list[Message]:
        if not isinstance(message, GenerateReqInput | EmbeddingReqInput | TokenizeReqInput):
            return []
        try:
            if isinstance(message, GenerateReqInput):
                prompts, jobs = self._generate(message)
            elif isinstance(message, EmbeddingReqInput):
                if self._pooling is None:
                    raise Refusal("This model generates text, and gives no vectors.", "model")
                prompts, jobs = self._pooling.jobs(message)
            else:
                prompts, jobs = [self._tokenize(message)], []
        except Refusal as refusal:
            failure = refusal.failure
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            logger.exception("Cannot tokenize request %s", message.rid)
            failure = Failure(message=f"The tokenizer failed with {type(error).__name__}.", status=500)
        else:
            return [TokenizerVerdict(rid=message.rid, route=message.route, prompts=prompts), *jobs]
        return [TokenizerVerdict(rid=message.rid, route=message.route, failure=failure)]

    def is_slow(self, message: Message) -> bool:
        """Whether a request may take long however small it is, as it has an image or a new grammar."""
        if not isinstance(message, GenerateReqInput):
            return isinstance(message, TokenizeReqInput) and bool(images_of(message.prompt))
        return any(
            images_of(prompt)
            or self._constraints.must_compile(prompt, message.options_of(index).output_format, message.tenant)
            for index, prompt in enumerate(message.prompts)
        )

    def _tokenize(self, request: TokenizeReqInput) -> PromptInfo:
        self._budgets.budget(request.options)  # Refuses the options for which a chat would be refused.
        limit = max(self._card.max_model_len, MAX_COUNTED_TOKENS)
        prompt = self._budgets.with_switches(request.prompt, request.options)
        processor = self._images.processor() if self._images else None
        encoded = self._prompts.encode(prompt, limit, processor)
        return self._prompts.describe(encoded, in_full=True)

    def _generate(self, request: GenerateReqInput) -> tuple[list[PromptInfo], list[Message]]:
        if not 0 < len(request.prompts) * request.n <= SAMPLE_ID_SPACE:
            raise Refusal(f"The number of prompts times n must be from 1 to {SAMPLE_ID_SPACE}.", "n")
        infos: list[PromptInfo] = []
        jobs: list[TokenizedGenerateReqInput] = []
        processor = self._images.processor() if self._images else None
        for index, prompt in enumerate(request.prompts):
            with blaming(index, len(request.prompts)):
                options = request.options_of(index)
                prompt = self._budgets.with_switches(prompt, options)
                encoded = self._prompts.encode(prompt, self._card.max_model_len, processor)
                if not encoded.ids:
                    raise Refusal("The prompt is empty: it encodes to no tokens.", param_of(prompt))
                shares = index > 0 and options.output_format == request.options_of(index - 1).output_format
                if not shares or isinstance(prompt, ChatPrompt):
                    constraint = self._constraints.build(prompt, options.output_format, request.tenant)
                infos.append(self._prompts.describe(encoded, in_full=request.return_prompts))
                jobs.append(self._job(request, index, prompt, encoded, constraint))
        check_reply_size(jobs, self._card, return_prompts=request.return_prompts)
        return infos, [*jobs]

    def _job(
        self,
        request: GenerateReqInput,
        index: int,
        prompt: Prompt,
        encoded: EncodedPrompt,
        constraint: Constraint,
    ) -> TokenizedGenerateReqInput:
        options, terms = request.options_of(index), request.terms_of(index)
        stop = stop_params(options, self._card, len(encoded.ids), param_of(prompt), self._max_new_tokens)
        sampling = sampling_params(options, self._defaults, self._card, constraint.grammar)
        samples = [
            Sample(rid=sample_id(request.rid, index * request.n + i), seed=sample_seed(terms.seed, i))
            for i in range(request.n)
        ]
        return TokenizedGenerateReqInput(
            rid=samples[0].rid,
            route=request.route,
            input_ids=encoded.ids,
            input_embeds=prompt.vectors if isinstance(prompt, EmbedsPrompt) else b"",
            tiles=encoded.tiles,
            samples=samples,
            sampling=replace(sampling, call_starts=list(constraint.call_starts)),
            stop=stop,
            thinking=self._budgets.params(
                options, encoded, stop.max_tokens, prompt if isinstance(prompt, ChatPrompt) else None
            ),
            logprobs=logprob_params(options, self._card, len(encoded.ids), self._logprobs_mode),
            text=_text_params(prompt, options, self._form),
            adapter=options.adapter,
            priority=terms.priority,
            tenant=request.tenant,
            subqueue=request.subqueue,
            cache_salt=terms.cache_salt,
            routing_key=terms.routing_key,
            received_time=request.received_time,
        )


def _text_params(prompt: Prompt, options: GenerateOptions, form: ToolFormat | None) -> TextParams:
    chat = prompt if isinstance(prompt, ChatPrompt) else None
    functions = callable_functions(prompt)
    output = options.output_format
    types = {function["name"]: form.types(function) for function in functions} if form else {}
    return TextParams(
        split_reasoning=chat is not None,
        continues_message=chat is not None and chat.continue_final_message,
        drops_layout=chat is not None and (output is None or output.kind in JSON_KINDS or bool(functions)),
        parse_tools=bool(functions),
        calls_only=chat is not None and chat.tool_choice == "required",
        parallel_tool_calls=chat is None or chat.parallel_tool_calls,
        repairs_arguments=bool(functions),
        tool_types=types,
        skip_special_tokens=options.skip_special_tokens,
        include_stop=options.include_stop,
    )
