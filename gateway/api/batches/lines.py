"""A batch's input as lines, each line as a call, and each call's reply as a line of output. No I/O."""

import codecs
import io
import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from tokenbus.gateway.api.batches.protocol import TASKS
from tokenbus.gateway.errors import ApiError, invalid, missing, refusal
from tokenbus.gateway.http.json_body import SHELL_HINT, Json, decode
from tokenbus.gateway.limits import MAX_BODY_BYTES
from tokenbus.schemas.base import Failure
from tokenbus.schemas.batches import BatchRecord, TokenCounts
from tokenbus.schemas.codec import UNREADABLE

Fields = dict[str, Raw]
"""A JSON object whose values are not decoded. The route decodes a body, within its own limits."""

_decode_fields = msgspec.json.Decoder(Fields).decode
_OTHER_LINE_ENDS = re.compile("\x85|\u2028|\u2029".encode())
"""JSON may hold them unescaped, but `str.splitlines` would split a result there."""
_NOT_IN_A_BATCH = {
    **{
        (name, b"true"): "a line's result goes to the output file"
        for name in ("stream", "background", "resumable")
    },
    ("store", b"false"): (
        "a batch keeps each line and its result in files, until you delete them. "
        "Leave it out: a line is stored nowhere else"
    ),
}


class Line(NamedTuple):
    number: int
    """From 1, as an editor counts."""
    text: bytes
    """In UTF-8. One that is too long is cut somewhere past the limit."""

    def custom_id(self) -> str | None:
        with suppress(ApiError):
            return _text(self._decoded(), "custom_id")
        return None

    def call(self, batch: BatchRecord) -> "Call":
        """Raises ApiError."""
        fields = self._decoded()
        if _text(fields, "custom_id") is None:
            raise missing("custom_id")
        if (_text(fields, "method") or "POST").upper() != "POST":
            raise invalid("method", "expected `POST`")
        allowed = [batch.endpoint] if batch.endpoint else list(TASKS)
        if (url := _text(fields, "url") or batch.endpoint) is None or url not in allowed:
            raise invalid("url", f"expected {' or '.join(f'`{one}`' for one in allowed)}")
        if not _is_given(fields, "body"):
            raise missing("body")
        try:
            body = _decode_fields(fields["body"])
        except UNREADABLE:
            raise invalid("body", "expected a JSON object") from None
        for (name, value), reason in _NOT_IN_A_BATCH.items():
            if body.get(name) == Raw(value):
                message = f"`{name}: {value.decode()}` cannot be honoured: {reason}."
                raise refusal(message, param=name, code="unsupported_parameter")
        # A private request is sealed, so it leaves no copy outside the files, and costs the broker no sync.
        defaults: Json = {"store": False}
        if batch.endpoint or TASKS[url] == "generate":
            defaults["model"] = batch.models[0]
        unset = {name: value for name, value in defaults.items() if not _is_given(body, name)}
        return Call(url, _text(body, "model") or unset.get("model"), msgspec.json.encode(body | unset))

    def _decoded(self) -> Fields:
        if len(self.text) > MAX_BODY_BYTES:
            raise refusal(
                f"It is longer than {MAX_BODY_BYTES // 2**20} MiB.", status=413, code="invalid_line"
            )
        with suppress(*UNREADABLE):
            return _decode_fields(self.text)
        try:  # This decoder explains more, and takes lone surrogates.
            if isinstance(value := decode(self.text), dict):
                return _decode_fields(json.dumps(value))
        except ApiError as error:
            message = error.failure.message.replace("The request body", "It").replace("line 1, ", "")
            message = message.removesuffix(f" {SHELL_HINT}")
            raise refusal(message, code="invalid_line") from None
        raise refusal("It must be a JSON object.", code="invalid_line")


class Call(NamedTuple):
    url: str
    model: str | None
    body: bytes


async def read_lines(pieces: AsyncIterator[bytes]) -> AsyncIterator[Line]:
    """The lines that are not blank, in any Unicode encoding and with any line ends."""
    held, number = bytearray(), 0
    async for text in _as_utf8(pieces):
        *ends, rest = text.split(b"\n")
        for end in ends:
            held += end
            number += 1
            # Files that were joined have a byte order mark at each joint.
            if line := bytes(held).removeprefix(codecs.BOM_UTF8).strip():
                yield Line(number, line if len(held) <= MAX_BODY_BYTES else bytes(held))
            held.clear()
        if len(held) <= MAX_BODY_BYTES:
            held += rest


async def _as_utf8(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """With a line feed at every line's end. Bytes that are not UTF-8 pass, and fail only their own line."""
    decoder = None
    async for piece in pieces:
        if decoder is None:
            encoding = json.detect_encoding(piece)
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
        yield decoder.decode(piece).encode(errors="surrogateescape")
    if decoder is not None:
        yield decoder.decode(b"", final=True).encode(errors="surrogateescape") + b"\n"


def _is_given(fields: Fields, name: str) -> bool:
    return name in fields and fields[name] != Raw(b"null")


def _text(fields: Fields, name: str) -> str | None:
    try:
        return msgspec.json.decode(fields[name], type=str) if _is_given(fields, name) else None
    except UNREADABLE:
        raise invalid(name, "expected a string, in UTF-8") from None


class _Details(Struct):
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class _Usage(Struct):
    """In the words of chat, and in those of the Responses API."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Error(Struct):
    message: str
    param: str | None = None
    code: str | int | None = None


class _Summary(Struct):
    usage: _Usage | None = None
    error: _Error | None = None


class Reply(NamedTuple):
    status: int
    request_id: str | None
    body: bytes

    def summary(self) -> tuple[TokenCounts, Failure | None]:
        found = _Summary() if self.body.startswith(b"[") else msgspec.json.decode(self.body, type=_Summary)
        if self.status != 200 and (error := found.error):
            code = error.code if isinstance(error.code, str) else None
            return TokenCounts(), Failure(
                message=error.message, status=self.status, param=error.param, code=code
            )
        usage = found.usage or _Usage()
        counts = TokenCounts(
            usage.prompt_tokens or usage.input_tokens,
            (usage.prompt_tokens_details or usage.input_tokens_details or _Details()).cached_tokens,
            usage.completion_tokens or usage.output_tokens,
            (usage.completion_tokens_details or usage.output_tokens_details or _Details()).reasoning_tokens,
        )
        return counts, None


def result_line(batch: BatchRecord, line: Line, reply: Reply | None, failure: Failure | None) -> bytes:
    response = reply and {
        "status_code": reply.status,
        "request_id": reply.request_id,
        "body": Raw(reply.body),
    }
    error = failure and {
        "code": failure.code or ("invalid_request" if failure.status < 500 else "server_error"),
        "message": f"Line {line.number}: {failure.message}",
        "param": failure.param,
    }
    name = f"batch_req_{batch.id.rpartition('_')[2]}_{line.number}"
    fields = {"id": name, "custom_id": line.custom_id(), "line": line.number}
    text = msgspec.json.encode(fields | {"response": response, "error": error})
    return _OTHER_LINE_ENDS.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), text) + b"\n"
