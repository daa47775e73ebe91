"""How the debugging commands find a bus, and what they leave as it was."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from tests.cli.debugging import json_of, refusal_of
from tests.support.messages import new_rid, rows
from tests.support.servers import Broker, own_bus
from tokenbus.cli.flag_values import parse_moment
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import LOCK_FILE, EmbeddedBroker, free_port
from tokenbus.infra.process.offline_broker import changing, reading
from tokenbus.infra.settings import Settings


async def fill(url, model, batches=1, **settings):
    async with own_bus(url, model=model, **settings) as bus:
        for offset in range(batches):
            await bus.send(rows([new_rid()], offset, token_ids=range(2**16, 2**16 + 150_000)))


def files_of(folder):
    return {path: path.read_bytes() for path in (folder / "jetstream").rglob("*") if path.is_file()}


def test_a_stopped_servers_folder_is_read_whole_however_old_and_is_not_changed():
    with Broker() as broker:
        asyncio.run(fill(broker.url, "old", batches=14, retention_seconds=5))
        expired = time.time() + 5
        broker.kill()
        (broker.folder / LOCK_FILE).touch()
        before = files_of(broker.folder)
        assert sum(path.suffix == ".blk" and "sampled" in str(path) for path in before) > 1
        with reading(broker.folder):
            with pytest.raises(StartupError, match="is using"):
                EmbeddedBroker(Settings(data_dir=broker.folder))
            with pytest.raises(StartupError, match="Another command"), changing(broker.folder):
                pass
        time.sleep(max(expired - time.time(), 0))
        lines = json_of("tail", "sampled", env={"TOKENBUS_DATA_DIR": str(broker.folder)})
        assert [line["message"]["offsets"] for line in lines] == [[offset] for offset in range(14)]
        assert files_of(broker.folder) == before


def test_models_are_found_and_nothing_is_declared():
    with Broker() as broker:
        assert "no streams" in refusal_of("backlog", "--nats-url", broker.url)
        assert not files_of(broker.folder)
        for model in ("org/One", "two"):
            asyncio.run(fill(broker.url, model))
        assert "one of 'org/One', 'two'" in refusal_of("tail", "--nats-url", broker.url)
        reports = json_of("backlog", "--since", "1m", env={"TOKENBUS_NATS_URL": broker.url})
        assert [report["model"] for report in reports] == ["org/One", "two"]


def test_a_place_that_is_wrong_gets_one_line_without_secrets(tmp_path):
    url = f"nats://user:sesame@127.0.0.1:{free_port()}"
    line = refusal_of("backlog", "--nats-url", url)
    assert "cannot be reached" in line and "sesame" not in line
    assert "only one of" in refusal_of("tail", "--nats-url", url, "--data-dir", tmp_path)
    variables = {"XDG_STATE_HOME": str(tmp_path), "TOKENBUS_NATS_URL": url}
    assert f"{tmp_path}/tokenbus/9" in refusal_of("purge", "--yes", "--port", 9, env=variables)
    assert not list(tmp_path.iterdir())


NOW = datetime(2030, 1, 31, 12, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("text", "ago"),
    [("90s", 90), ("1.5h", 5400), ("11:58Z", 120), ("13:00Z", 23 * 3600), ("2030-01-31T12:00+01:00", 3600)],
)
def test_times(text, ago):
    assert parse_moment("--since", text, NOW) == NOW - ago == parse_moment("--since", str(NOW - ago), NOW)


@pytest.mark.parametrize("text", ["", "10", "-5m", "25:00", "soon", "inf", "9" * 400])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(StartupError, match="--since must be a time"):
        parse_moment("--since", text, NOW)
