import pytest
from typer.testing import CliRunner

from tokenbus.cli import serve
from tokenbus.cli.app import app
from tokenbus.infra.settings import FLAGS, variable_of


@pytest.fixture
def parse(monkeypatch):
    """The settings with which `serve` would start. `parse.notes` is what it said of the last command line."""
    for field in FLAGS:
        monkeypatch.delenv(variable_of(field), raising=False)
    parsed = []
    monkeypatch.setattr(serve, "run_server", parsed.append)

    def parse(*words, env=None):
        result = CliRunner().invoke(app, ["serve", *map(str, words)], env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        parse.notes = result.stderr
        return parsed.pop()

    return parse
