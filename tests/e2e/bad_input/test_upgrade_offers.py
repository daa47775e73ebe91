"""An offer of another protocol is ignored, and a body is never read as a request."""

import re
import socket

import pytest

from tests.e2e.bad_input.tiny import HELLO, assert_unharmed

OFFER = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAA\r\n"
POST = b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\n"
BODY = b'{"prompt": "abc", "add_special_tokens": false}'
SIZED = b"content-length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
LAST = b"GET /nowhere HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"


@pytest.fixture
def connection(tiny):
    with socket.create_connection(("127.0.0.1", tiny.port), timeout=30) as connection:
        yield connection
    assert_unharmed(tiny)


def replies(connection, sent):
    """Each status and count of tokens, until the server closes."""
    connection.sendall(sent)
    received = b"".join(iter(lambda: connection.recv(2**16), b""))
    return [int(number) for number in re.findall(rb'(?:HTTP/1.1 |"count":)(\d+)', received)]


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_a_request_with_an_offer_gets_the_same_reply(tiny, protocol):
    offer = {"connection": "Upgrade", "upgrade": protocol}
    reply = tiny.http.post("/v1/chat/completions", json=HELLO | {"return_token_ids": True}, headers=offer)
    assert reply.json()["choices"][0]["token_ids"] == tiny.first_answer


@pytest.mark.parametrize("body", [SIZED, CHUNKED], ids=["sized", "chunked"])
def test_requests_that_arrive_together_are_each_served(connection, body):
    assert replies(connection, (POST + OFFER + body) * 2 + LAST) == [200, 3, 200, 3, 404]


def test_a_body_that_comes_after_its_head_is_waited_for(connection):
    connection.sendall(POST + OFFER + b"expect: 100-continue\r\n" + SIZED.removesuffix(BODY))
    assert connection.recv(2**16).startswith(b"HTTP/1.1 100")
    assert replies(connection, BODY + LAST) == [200, 3, 404]


def test_the_last_request_of_a_connection_may_make_an_offer(connection):
    assert replies(connection, POST + OFFER + b"connection: close\r\n" + SIZED) == [200, 3]


@pytest.mark.parametrize("offer", [b"", OFFER], ids=["plain", "with an offer"])
def test_a_tunnel_is_refused_and_its_connection_closed(connection, offer):
    assert replies(connection, POST.replace(b"POST", b"CONNECT") + offer + SIZED + LAST) == [400]
