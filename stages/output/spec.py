"""What a claim tells the output stages about its job, with no more of the prompt than they need."""

from contextlib import suppress

from tokenbus.schemas.control import OutputSpec
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import StopParams, TextParams
from tokenbus.schemas.pooling import AnyJob, TokenizedEmbeddingReqInput

MIN_CONTEXT = 8


def output_spec(job: AnyJob, card: ModelCard) -> OutputSpec:
    if isinstance(job, TokenizedEmbeddingReqInput):  # its first row ends it
        length, stop = job.num_tokens, StopParams(max_tokens=0)
        return OutputSpec(
            prompt_len=length, context_from=length, context=[], stop=stop, thinking=None, text=TextParams()
        )
    prompt, markers = job.input_ids, card.markers
    needed_from, margin = len(prompt), MIN_CONTEXT
    if job.thinking is not None and markers is not None:
        # No block is open before the first token that could complete a start marker.
        with suppress(ValueError):
            needed_from = prompt.index(markers.start[-1], job.thinking.scan_from)
        margin = max(margin, len(markers.start), len(markers.force), len(markers.tool))
    context_from = max(needed_from - margin, 0)
    return OutputSpec(
        prompt_len=len(prompt),
        context_from=context_from,
        context=prompt[context_from:],
        stop=job.stop,
        thinking=job.thinking if markers is not None else None,
        text=job.text,
    )
