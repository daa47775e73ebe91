import pytest

from tokenbus.infra.bus import notices
from tokenbus.infra.storage import archiver, erasure


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    """The tests call each round themselves."""
    for name in ("SETTLE_SECONDS", "FULL_WAIT", "LABEL_INTERVAL"):
        monkeypatch.setattr(archiver, name, 0)
    for name in ("SETTLE_SECONDS", "RECHECK_SECONDS"):
        monkeypatch.setattr(erasure, name, 0)
    monkeypatch.setattr(notices, "INTERVAL", 0)
    monkeypatch.setattr(archiver, "ROUND", 60)
