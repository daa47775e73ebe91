import pytest

from tokenbus.infra.process.inspector_key import with_inspector_key
from tokenbus.infra.settings import Settings


def key_in(folder, **flags):
    return with_inspector_key(Settings(data_dir=folder, **flags)).inspector_key


def test_the_key_is_private_and_lasts_and_an_admin_key_needs_none(tmp_path):
    folder = tmp_path / "data"
    assert key_in(folder, admin_key="root") is None and not folder.exists()
    assert key_in(folder) == key_in(folder) == (folder / "inspector.key").read_text().strip()
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "inspector.key")] == [0o700, 0o600]
    assert key_in(folder) != key_in(tmp_path / "other")


@pytest.mark.parametrize("spoil", [lambda path: path.chmod(0o644), lambda path: path.write_text("x" * 99)])
def test_a_key_that_is_damaged_or_that_others_could_read_is_replaced(tmp_path, spoil):
    old = key_in(tmp_path)
    spoil(path := tmp_path / "inspector.key")
    assert old != key_in(tmp_path) == key_in(tmp_path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_folder_that_cannot_keep_the_key_does_not_open_the_inspector(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert len({key_in(tmp_path / "file"), key_in(tmp_path / "file"), None}) == 3
    assert "will change at the next start" in caplog.text
