"""Given anything, our parsers return or raise their own error. Where there is an oracle, they agree."""

import base64
import copy
import json
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote

import msgpack
import msgspec
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from starlette.datastructures import Headers

from tests.support.messages import job, request_record, rows, tokenize_request
from tests.support.servers import THOROUGH
from tokenbus.cli import recording
from tokenbus.cli.bench import BenchError
from tokenbus.cli.bench.stream import Stopwatch
from tokenbus.cli.display import clock
from tokenbus.cli.escape import JOINERS, escaped, json_line
from tokenbus.cli.flag_values import parse_moment
from tokenbus.cli.settings_parser import REPEATABLE, TYPES, parse_settings
from tokenbus.gateway import multimodal
from tokenbus.gateway.api.anthropic.render import input_of
from tokenbus.gateway.api.common.content_blocks import decode_reasoning, encode_reasoning
from tokenbus.gateway.dispatch.resume import ResumePoint, event_id, parse_event_id
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.http import json_body
from tokenbus.gateway.http.auth import Keys
from tokenbus.gateway.http.origin_check import OriginCheck
from tokenbus.gateway.limits import MAX_DEPTH
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import to_environment
from tokenbus.schemas.codec import CodecError, decode, encode
from tokenbus.schemas.images import ImageFile
from tokenbus.stages.formats import FORMATS
from tokenbus.stages.formats.tool_parser import ToolParser

fuzzed = settings(
    max_examples=25 * THOROUGH,
    derandomize=THOROUGH == 1,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

DEEP = '{"a":' * 5000
RECORDING = json.loads(Path(__file__).parents[2].joinpath("fixtures/recording-v1.json").read_text())


def soup(*scraps):
    """Text that is mostly made of a format's own pieces, which plain random text would seldom hit."""
    return st.lists(st.sampled_from([*scraps, *"a\u00e9\u0663\U0001f98a\x00\u2028"]), max_size=12).map(
        "".join
    )


JSON_SCRAPS = (*'{}[]",:\\ \n1-', '\\"', "\\u", "\\ud800", "null", "NaN", "1e999", '"a":', "\ufeff", "\0")
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | soup(*'[]{},:"\\')
scalars |= st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(soup(*'[,"\\'), inner, max_size=3),
    max_leaves=8,
)


def changed(data, value):
    """A copy with one part, at any depth, removed or replaced."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if not keys or data.draw(st.integers(0, 9)) == 9:
        return data.draw(values)
    value, key = copy.copy(value), data.draw(st.sampled_from(keys))
    if data.draw(st.integers(0, 9)) == 9:
        del value[key]
    else:
        value[key] = changed(data, value[key])
    return value


def in_pieces(data, whole):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=6)))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


def depth_of(value):
    parts = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, parts), default=0) if isinstance(value, dict | list) else 0


@fuzzed
@given(
    st.lists(values, max_size=3), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.booleans()
)
def test_a_body_is_measured_and_read_as_it_was_written(value, encoding, escaping):
    text = json.dumps(value, ensure_ascii=escaping)
    assert json_body.decode(text.encode(encoding)) == value
    spare = MAX_DEPTH - depth_of(value)
    assert json_body.decode(("[" * spare + text + "]" * spare).encode(encoding))
    with pytest.raises(ApiError, match="levels deep"):
        json_body.decode(("[" * (spare + 1) + text + "]" * (spare + 1)).encode(encoding))


@fuzzed
@given(st.binary() | st.builds(str.encode, soup(*JSON_SCRAPS), st.sampled_from(["utf-8", "utf-16"])))
def test_any_body_is_refused_or_gives_text_that_can_be_sent_on(body):
    try:
        value = json_body.decode(body)
    except ApiError as error:
        assert error.failure.status == 400 and msgspec.json.encode(error.failure)
    else:
        assert json.dumps(value, allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@fuzzed
@given(st.data())
def test_any_output_gives_the_same_calls_in_any_pieces(form, data):
    call = form.write([("f", {"a": "VALUE"})])
    heads = [form.opener + '{"name": "', '{"name": "f"', call.partition('{"a"')[0], *call.split("VALUE")]
    text = data.draw(soup(*JSON_SCRAPS, *heads, form.opener, form.closer, form.separator, '"parameters":'))

    def parse(pieces):
        parser, content, calls = ToolParser(repairs=True), "", {}
        for index, piece in enumerate(pieces, 1):
            parsed = parser.feed(form, piece, "turn" if index == len(pieces) else None)
            assert msgspec.msgpack.encode([parser, parsed.calls])  # for a snapshot, and for a row
            content += parsed.content
            for call in parsed.calls:
                calls[call.index] = calls.get(call.index, call.name) + call.arguments
        return content, calls

    assert parse(in_pieces(data, text)) == parse([text])


@fuzzed
@given(st.dictionaries(st.text(), values, max_size=3), soup(*JSON_SCRAPS), st.integers(0, 200))
def test_a_calls_arguments_give_an_object_wherever_they_are_cut(arguments, noise, cut):
    text = json.dumps(arguments)
    assert input_of(text, cut=False) == arguments
    assert input_of(text[:cut], cut=True).keys() <= arguments.keys()
    assert isinstance(input_of(text[:cut] + noise, cut=True), dict)


@fuzzed
@given(st.integers(0, 2**63), st.integers(0, 40), soup(*"AQ-_=+ "))
def test_an_event_id_is_read_back_and_any_change_to_it_is_refused(position, at, noise):
    place = ResumePoint(position, 1, 0, [None, (3, 2, 1, 0, 1)])
    own = event_id(b"secret", place).decode()
    assert parse_event_id(b"secret", own) == place
    for other in {noise, own[:at] + noise, own[:at] + noise + own[at + 1 :]} - {own}:
        with pytest.raises(ApiError):
            parse_event_id(b"secret", other)


@fuzzed
@given(st.text(), soup(*"AZ/+="))
def test_sealed_reasoning_is_read_back_and_other_text_raises_nothing(text, noise):
    assert decode_reasoning(encode_reasoning(text)) == text
    assert isinstance(decode_reasoning(encode_reasoning("") + noise), str)


@fuzzed
@given(st.data(), st.sampled_from([job(2), rows(["a", "b"]), request_record(), tokenize_request("é")]))
def test_the_codec_refuses_a_changed_message_or_can_send_it_on(data, message):
    payload = encode(message)
    before, after, *_ = *in_pieces(data, payload), b""
    for damaged in msgpack.packb(changed(data, msgpack.unpackb(payload))), before + b"\xff" + after[1:]:
        try:
            sent = encode(decode(damaged))
        except CodecError:
            continue
        assert encode(decode(sent)) == sent


@fuzzed
@given(st.data())
def test_a_changed_recording_is_read_or_explained(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    content = json.dumps(changed(data, RECORDING | {"sha256": None})).encode()
    at = data.draw(st.integers(0, len(content)))
    for damaged in content, content[:at] + data.draw(st.binary(max_size=2)) + content[at + 1 :]:
        path.write_bytes(damaged)
        with suppress(StartupError):
            assert recording.read(path).record.n > 0


@fuzzed
@given(st.binary(), soup("data:", ";base64", ",", "%", "%ff", *"=AQ-_\n"))
def test_a_data_url_is_read_in_each_spelling_or_refused(content, noise):
    def read(text):
        return multimodal._decode(ImageFile(param="image", url=text))

    plain, safe = base64.b64encode(content).decode(), base64.urlsafe_b64encode(content).decode()
    for text in plain, safe.rstrip("="), quote(plain), base64.encodebytes(content).decode():
        assert read(f"data:image/png;BASE64,{text}") == content
    for text in noise, f"data:;base64,{noise}":
        with suppress(ApiError):
            assert isinstance(read(text), bytes)


@fuzzed
@given(st.data(), st.integers(1, 5), st.sampled_from([b"\n", b"\r\n"]))
def test_the_bench_counts_the_same_chunks_in_any_pieces(data, count, end):
    usage = b'data:{"usage": {"prompt_tokens": 1, "completion_tokens": 7}}'
    lines = [*[b'data: {"choices": [{}]}', b"", b": ping", b"id: 1"] * count, usage, b"data: [DONE]", b""]
    watch = Stopwatch()
    for piece in in_pieces(data, end.join(lines)):
        watch.receive(piece)
    assert len(watch.stop(7).chunks) == count


@fuzzed
@given(soup(*JSON_SCRAPS, "\ndata: ", '{"error":', '{"usage":', '{"choices":'), st.binary(max_size=2))
@example('{"error":"', b'\xff"}')
@example(DEEP, b"")
def test_the_bench_fails_in_its_own_words_on_any_other_stream(text, noise):
    watch = Stopwatch()
    with pytest.raises(BenchError):
        watch.receive(b"data: " + text.encode() + noise + b"\n")
        watch.stop(1)


@fuzzed
@given(soup(*"0129:.-+TZWsmhd ", "2030-01-31", "9999-12-31T23:59:59", "0001-01-01", "14:02", "-23:59", "24"))
@example("9999-12-31T23:59:59-23:59")
@example("99999999999")
def test_a_moment_is_refused_or_can_be_shown(text):
    with suppress(StartupError):
        assert clock(parse_moment("--since", text, 1.8e9))


TEXT_FLAGS = sorted(name for name, kind in TYPES.items() if kind is not bool)
flag_values = soup(*JSON_SCRAPS, *"=*kG.9/~", "image", "gateway", "http://", "\udcff", '{"name":"', "inf")


@pytest.mark.parametrize("name", TEXT_FLAGS)
@settings(fuzzed, max_examples=2 * THOROUGH)
@given(flag_values)
@example("")
@example('["\udcff"]')
@example('{"\udcff": 1}')
@example(DEEP)
def test_any_value_of_a_flag_is_taken_or_explained(name, text):
    with suppress(StartupError):
        parsed = parse_settings({"enable_lora": True, name: [text] if name in REPEATABLE else text})
        assert msgspec.msgpack.encode(parsed.as_flags())  # Heartbeats and /server_info carry settings.
        assert to_environment(parsed)


@fuzzed
@given(st.dictionaries(st.sampled_from(["host", "origin", "authorization", "x-api-key"]), st.binary()))
def test_no_header_passes_for_a_key_or_breaks_the_guard(given):
    raw = [(name.encode(), value) for name, value in given.items()]
    for scheme in (b"", b"Basic ", b"Bearer "):
        scope = {"path": "/", "headers": [(name, scheme + value) for name, value in raw]}
        assert Keys({"key " * 8: "name"}, "root " * 8).check(scope, key="admin").status == 401
    failure = OriginCheck(hosts=frozenset()).check(Headers(raw=raw), admin=False, only_reads=True)
    assert failure is None or failure.status == 403


@fuzzed
@given(st.text())
def test_text_from_the_bus_is_shown_without_controls_and_reads_back(text):
    assert json.loads(json_line(text)) == text
    assert all(char.isprintable() or char in JOINERS for char in escaped(text) + json_line(text))
