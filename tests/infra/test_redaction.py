import json
import logging

import pytest

from tokenbus.cli.settings_parser import parse_settings
from tokenbus.infra.redaction import RedactingFormatter, without_secrets
from tokenbus.infra.settings import Settings


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("nats://broker:4222", "nats://broker:4222"),
        ("nats://ann:hush@a:4222, tls://hush@b", "nats://a:4222,tls://b"),
        ("nats://u:hush,/@hush@one:1,tls://hush@two", "<hidden>,tls://two"),
        ("ann:hush@broker", "broker"),
        ("nats://ann:hush@hush,hush@broker", "nats://broker"),
        ("wss://broker/hush?token=hush#hush", "wss://broker"),
        ("nats://ann:hush/hush@broker", "<hidden>"),
        ("wss://broker?token=hush@hush", "<hidden>"),
    ],
)
def test_no_secret_is_shown_even_inside_a_url(url, shown):
    secrets = dict.fromkeys(["api_key", "admin_key", "nats_creds", "nats_key"], "hush")
    public = without_secrets(parse_settings({"nats_url": url, **secrets, "admin_key": "hush too"}))
    assert (public["nats_url"], public["port"]) == (shown, 8000)
    assert "hush" not in json.dumps(public)


def test_what_a_library_quotes_is_taken_out_of_the_log(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush-of-the-hub")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "team=ai,Authorization: Bearer hush-of-traces==")
    settings = Settings(
        api_key="hush-of-clients",
        admin_key="hush-of-clients-too",
        nats_url="nats://somebody:hush%2Fpassword@broker:4222,tls://hush-token@broker",
        otlp_traces_endpoint="https://collector/v1/traces?k=hush-in-query",
    )
    quoted = "hush-of-the-hub hush-of-traces hush-of-clients-too hush/password hush-token k=hush-in-query"
    error = ValueError(f"{settings.nats_url} {settings.api_key}")
    record = logging.makeLogRecord(
        {"msg": "got %s", "args": (quoted,), "exc_info": (ValueError, error, None)}
    )
    assert RedactingFormatter(settings, "%(message)s").format(record).splitlines() == [
        "got" + " <hidden>" * 6,
        "ValueError: nats://somebody:<hidden>@broker:4222,tls://<hidden>@broker <hidden>",
    ]
