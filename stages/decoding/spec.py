"""What a claim tells the output stages about its job, with no more of the prompt than they need."""

from tokenbus.schemas.control import OutputSpec
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import StopParams, TextParams
from tokenbus.schemas.pooling import AnyJob, TokenizedEmbeddingReqInput
from tokenbus.schemas.thinking import first_position

MIN_CONTEXT = 8


def output_spec(job: AnyJob, card: ModelCard) -> OutputSpec:
    if isinstance(job, TokenizedEmbeddingReqInput):  # its first row ends it
        length, stop = job.num_tokens, StopParams(max_tokens=0)
        return OutputSpec(
            prompt_len=length, context_from=length, context=[], stop=stop, thinking=None, text=TextParams()
        )
    prompt, markers = job.input_ids, card.markers
    context_from = max(len(prompt) - MIN_CONTEXT, 0)
    if job.thinking is not None and markers is not None:
        context_from = min(context_from, first_position(markers, prompt, job.thinking))
    return OutputSpec(
        prompt_len=len(prompt),
        context_from=context_from,
        context=prompt[context_from:],
        stop=job.stop,
        thinking=job.thinking if markers is not None else None,
        text=job.text,
    )
