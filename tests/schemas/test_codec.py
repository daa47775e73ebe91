from typing import get_args

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fixtures.formats import MESSAGES
from tests.support.messages import job, rows, tokenize_request
from tests.support.properties import tried
from tokenbus.schemas.codec import CodecError, decode, encode
from tokenbus.schemas.control import StopReq
from tokenbus.schemas.requests import Prompt
from tokenbus.stages.formats.tool_parser import AnyReader

WIRE_BATCH = {
    "type": "BatchSampledOutput",
    "version": 1,
    "rids": ["a", "b"],
    "routes": ["route", "route"],
    "attempts": [1, 1],
    "offsets": [3, 3],
    "token_ids": [[7], [7]],
    "extras": [None, None],
}


def test_any_msgpack_reader_sees_named_columns_a_type_and_a_version():
    assert msgpack.unpackb(encode(rows(["a", "b"], offset=3))) == WIRE_BATCH


@pytest.mark.parametrize("kind", [*MESSAGES.values(), *get_args(Prompt), *get_args(AnyReader)])
def test_each_tag_is_spelled_out_and_does_not_follow_its_class_s_name(kind):
    class Renamed(kind):
        pass

    tag = kind.__struct_config__.tag
    assert Renamed.__struct_config__.tag == tag
    assert tag != kind.__base__.__struct_config__.tag, "It needs a `tag=` of its own."


def test_unknown_fields_are_ignored():
    assert decode(msgpack.packb(WIRE_BATCH | {"later": [1]})) == rows(["a", "b"], offset=3)


@pytest.mark.parametrize("message", [job(n=2), tokenize_request("🦊"), StopReq(rids=["a"])])
def test_a_message_survives_another_msgpack_library(message):
    assert decode(msgpack.packb(msgpack.unpackb(encode(message)))) == message


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"type": "Unheard"}, {"offsets": [3]}, {"offsets": ["3", "3"]}]
)
def test_a_wrong_version_type_or_column_is_refused(change):
    with pytest.raises(CodecError):
        decode(msgpack.packb(WIRE_BATCH | change))


@pytest.mark.parametrize("message", [tokenize_request("\ud800"), rows(["a"], offset=2**64)])
def test_what_msgpack_cannot_hold_is_a_codec_error(message):
    with pytest.raises(CodecError):
        encode(message)


@tried(150)
@given(st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_damaged_bytes_give_a_valid_message_or_a_codec_error(at, damage):
    payload = encode(job())
    try:
        message = decode(payload[:at] + damage + payload[at + len(damage) :])
    except CodecError:
        return
    assert decode(encode(message)).rid == message.rid
