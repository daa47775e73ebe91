"""What a turn goes on from: the token ids of an earlier one, which are never tokenized again.

A turn's gateway stores them as it finishes the reply. Where it could not, because it died or the client had
left, they are read back from the text log.
"""

import asyncio
import sys

from msgspec.structs import replace
from starlette.types import Receive

from tokenbus.gateway.dispatch.samples import Sample
from tokenbus.gateway.dispatch.state import HUNG_UP, ReqState
from tokenbus.gateway.errors import ApiError, invalid
from tokenbus.gateway.outbound.reply import serving
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.infra.bus.reads import find_record
from tokenbus.schemas.conversations import TurnRecord
from tokenbus.schemas.ids import request_id_of, sample_index_of

PATIENCE = 2.0
"""How long the log is searched for the end of a turn that is not known to have one."""
ABORT_PATIENCE = 15.0
"""The same for one that has been told to stop."""
PARAM = "session_params.rid"
_NOT_THE_TURNS_FAULT = ("overloaded", "shutting_down")


def with_tokens(turn: TurnRecord, state: ReqState, output: list[int]) -> TurnRecord:
    prompt = state.prompt_of(state.samples[sample_index_of(turn.rid)])
    return replace(turn, input_ids=prompt.token_ids or [], output_ids=output)


async def recover(pipeline: Pipeline, turn: TurnRecord, receive: Receive, *, stopped: bool) -> TurnRecord:
    """The turn with its tokens, from the log."""
    request_id = request_id_of(turn.rid)
    record = pipeline.dispatcher.record_of(request_id) or await find_record(pipeline.bus, request_id)
    if record is None:
        raise invalid(PARAM, "that turn has not finished, or the log no longer has it")
    try:
        state = await pipeline.read_back(record)
        async with (
            asyncio.timeout(None if record.outcome else ABORT_PATIENCE if stopped else PATIENCE),
            serving(pipeline.dispatcher, state, receive),
        ):
            output = await _output_of(state, state.samples[sample_index_of(turn.rid)])
    except TimeoutError:
        raise invalid(PARAM, "that turn has not finished") from None
    except ApiError as error:
        if error.failure.code in _NOT_THE_TURNS_FAULT:
            raise
        raise invalid(PARAM, f"that turn has no output to go on from ({error.failure.message})") from None
    return with_tokens(turn, state, output)


async def _output_of(state: ReqState, sample: Sample) -> list[int]:
    """It does not wait for the request's other samples."""
    output: list[int] = []
    while True:
        for delta in state.take():
            if delta.sample is sample:
                output += delta.token_ids
                if delta.finish is not None:
                    return output
        if state.failure is not None or not state.attended:
            raise ApiError(state.failure or HUNG_UP)
        state.room = sys.maxsize  # It is never parked, as a slow client is.
        await state.changed()
