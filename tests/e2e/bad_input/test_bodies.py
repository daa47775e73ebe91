"""A body works however it was saved, or gets a message that names the cause."""

import gzip
import json

import pytest

from tests.e2e.bad_input.tiny import assert_unharmed

TEXT = "Grüß dich, 世界 🦊 مرحبا"
SAVED = json.dumps({"messages": [{"role": "user", "content": TEXT}]}, ensure_ascii=False, indent=2) + "\n"
FORM = {"content-type": "application/x-www-form-urlencoded"}


def text_read(server, content, headers=None):
    tokens = server.http.post("/tokenize", content=content, headers=headers).raise_for_status().json()
    return server.http.post("/detokenize", json=tokens).json()["prompt"].split("\n")[1].partition("</s>")[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("headers", [None, FORM, {"content-type": "text/plain; charset=utf-8"}])
def test_any_unicode_encoding_line_end_and_content_type_gives_the_same_text(tiny, encoding, headers):
    assert text_read(tiny, SAVED.replace("\n", "\r\n").encode(encoding), headers) == TEXT


@pytest.mark.parametrize("half", [rb"\ud83e", "\ud83e".encode(errors="surrogatepass")])
def test_half_an_emoji_becomes_the_replacement_character(tiny, half):
    assert text_read(tiny, SAVED.encode().replace("🦊".encode(), half)) == TEXT.replace("🦊", "\ufffd")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "It is empty"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "a"', "column 15, before its end"),
        ('{"prompt": "Grüß"}'.encode("cp1252"), "not valid UTF-8: byte 14 is 0xfc"),
        (SAVED.encode("utf-16")[:-1], "not valid UTF-16"),
        (b'{"prompt": "a\r\nb"}', r"control character at line 1, column 14, before '\r\nb"),
        (rb'{"prompt": "C:\Users"}', r"Invalid \escape"),
        ("{\u201cprompt\u201d: 1}".encode(), "in double quotes at line 1, column 2, before '\u201cprompt"),
        (b'{"prompt": "a"}\n{"prompt": "b"}', "Extra data at line 2"),
        (b"'{prompt:a}'", "A shell may have changed its quotes"),
        (b"{prompt:a}", "A shell may have changed its quotes"),
        (b"@body.json", "a file's name"),
        (b"prompt=a&n=1", "a form"),
        (b'--x\r\nContent-Disposition: form-data; name="prompt"', "a form"),
        (b'{"prompt": "a", "top_p": NaN}', "`top_p`: numbers must be finite"),
        (b'{"prompt": "a", "top_p": 1e999}', "`top_p`: numbers must be finite"),
        (b'{"prompt": [1, Infinity, -Infinity]}', "`prompt`: numbers must be finite"),
        (b'{"n": %b}' % (b"9" * 5000), "too many digits"),
        (b"[" * 100_000, "levels deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_explained(tiny, content, cause):
    response = tiny.http.post("/v1/completions", content=content, headers=FORM)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_compression_is_refused_by_name(tiny):
    content = gzip.compress(SAVED.encode())
    response = tiny.http.post("/tokenize", content=content, headers={"content-encoding": "gzip"})
    assert response.status_code == 415
    assert "compressed with `gzip`" in response.json()["error"]["message"]


def test_deep_json_inside_a_string_harms_no_stage(tiny):
    deep = '{"a":' * 5000 + "1" + "}" * 5000
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": deep}}]}
    assert tiny.http.post("/tokenize", json={"messages": [call]}).status_code == 200
    assert tiny.http.post("/v1/completions", json={"prompt": "a", "json_schema": deep}).status_code == 400
    assert_unharmed(tiny)
