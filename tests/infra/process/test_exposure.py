"""What other machines can reach, and what other users of this one can read."""

import os
import socket

import pytest

from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import EmbeddedBroker
from tokenbus.infra.process.listener import listen
from tokenbus.infra.process.probe import Probe
from tokenbus.infra.settings import Settings


@pytest.fixture
def bound(monkeypatch):
    """The addresses that would have been listened on. None is, so the tests open nothing to a network."""
    addresses = []
    monkeypatch.setattr(socket, "create_server", lambda address, **_: addresses.append(address[0]))
    return addresses


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "192.0.2.1"])
@pytest.mark.parametrize("opener", [listen, Probe])
def test_no_port_is_opened_beyond_loopback_without_a_key(bound, opener, host):
    with pytest.raises(StartupError, match="--api-key, or give --allow-unauthenticated"):
        opener(Settings(host=host, admin_key="root"), 8000)
    assert bound == []


def test_loopback_a_key_or_the_flag_will_do(bound):
    for host in ("127.0.0.2", "::1", "localhost"):
        listen(Settings(host=host), 8000)
    listen(Settings(host="0.0.0.0", api_key="user"), 8000)
    listen(Settings(host="::", allow_unauthenticated=True), 8000)
    assert (len(bound), bound[3:]) == (5, ["0.0.0.0", "::"])


def open_to_others(folder):
    """After a broker has taken it."""
    os.close(EmbeddedBroker(Settings(data_dir=folder)).lock)
    return {path.name for path in (folder, *folder.iterdir()) if path.stat().st_mode & 0o077}


def test_a_copied_data_folder_is_made_private_again(tmp_path):
    folder = tmp_path / "data"
    assert open_to_others(folder) == set()
    for path in (folder, folder / "jetstream", folder / "broker.url", folder / "broker.conf"):
        path.chmod(0o755)
    assert open_to_others(folder) == set()


def test_in_a_folder_with_other_things_only_ours_are_closed(tmp_path):
    for path in (tmp_path, tmp_path / "jetstream", tmp_path / "photos"):
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
    assert open_to_others(tmp_path) == {tmp_path.name, "photos"}


def test_prompts_are_not_put_in_another_users_folder(tmp_path, monkeypatch):
    (tmp_path / "jetstream").mkdir()
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(StartupError, match="belongs to another user"):
        open_to_others(tmp_path)
