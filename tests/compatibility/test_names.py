"""No name that a release had is gone, and none arrives unseen. See tests/fixtures/make.py."""

import re
from pathlib import Path

import pytest

from tests.fixtures.make import LISTS, listed

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", LISTS)
def test_the_code_has_exactly_the_listed_names(name):
    now, before = LISTS[name](), listed(name) - listed("retired.txt")
    lost, new = ("\n".join(sorted(lines)) for lines in (before - now, now - before))
    assert not lost, f"These are promised. Bring them back:\n{lost}"
    assert not new, (
        f"These will be promised for ever. To list them, run python -m tests.fixtures.make:\n{new}"
    )


def test_the_changelog_names_each_retired_default():
    flags = {line.split()[1].rpartition("_")[2] for line in listed("retired.txt")}  # or streams
    changelog = (DOCS.parent / "CHANGELOG.md").read_text()
    assert [flag for flag in flags if f"`{flag}" not in changelog] == []


def test_the_manual_names_each_route_command_flag_and_metric():
    manual = "\n".join(page.read_text() for page in DOCS.glob("*.md"))
    words = {*re.findall(r"[\w/{}-]+(?:\.json)?", manual), *re.findall(r"\w+", manual)}
    words |= {f"/v1{word}" for word in words} | {
        f"--no-{word[2:]}" for word in words if word.startswith("--")
    }
    words |= {f"--{word[5:]}" for word in words if word.startswith("--no-")}
    kinds = {"route": 2, "command": 1, "flag": 2, "metric": 1}
    lines = (line.split() for line in listed("surface.txt"))
    names = {line[kinds[line[0]]].removeprefix("tokenbus_") for line in lines if line[0] in kinds}
    assert sorted(names - words) == []


def test_the_table_of_errors_has_exactly_the_codes():
    table = (DOCS / "api.md").read_text().partition("## Errors")[2].partition("## Limits")[0]
    cells = re.findall(r"^\| \d[^|]*\|([^|]*)\|", table, re.MULTILINE)
    codes = {line.removeprefix("error ") for line in listed("surface.txt") if line.startswith("error ")}
    assert set(re.findall(r"`(\w+)`", "".join(cells))) == codes
