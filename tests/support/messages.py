"""Small valid messages, for tests of what carries them."""

from tokenbus.infra.bus import PARTITIONS
from tokenbus.schemas.ids import new_request_id, partition_of, sample_id
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.outputs import BatchSampledOutput
from tokenbus.schemas.params import StopParams
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import (
    GenerateOptions,
    Sample,
    TextPrompt,
    TokenizedGenerateReqInput,
    TokenizeReqInput,
)

ROUTE = "route"
CARD = ModelCard(
    name="model",
    source="model",
    vocab_size=100,
    max_model_len=100,
    eos_token_ids=(2,),
    markers=None,
    tool_format=None,
)


def new_rid():
    return sample_id(new_request_id(), 0)


def rows(rids, offset=0, token_ids=(7,), kind=BatchSampledOutput, **columns):
    count = len(rids)
    return kind(
        rids=list(rids),
        routes=[ROUTE] * count,
        attempts=[1] * count,
        offsets=[offset] * count,
        token_ids=[list(token_ids)] * count,
        extras=[None] * count,
        **columns,
    )


def job(n=1, **fields):
    request = new_request_id()
    return TokenizedGenerateReqInput(
        rid=sample_id(request, 0),
        route=ROUTE,
        input_ids=[3, 4, 5],
        samples=[Sample(rid=sample_id(request, index), seed=index) for index in range(n)],
        stop=StopParams(max_tokens=5),
        **fields,
    )


def request_record(**fields):
    rid = new_request_id()
    shape = {"num_prompts": 1, "n": 1, "seed": 0, "priority": 0, "options": GenerateOptions()}
    life = {"lifetime": "plain", "id_prefix": "cmpl-", "grace": 0, "received_time": 1.0, "deadline": 2.0}
    return RequestRecord(
        rid=rid, route=ROUTE, partition=partition_of(rid, PARTITIONS), **shape | life | fields
    )


def tokenize_request(text, route=ROUTE, **fields):
    return TokenizeReqInput(rid=new_request_id(), route=route, prompt=TextPrompt(text=text), **fields)
