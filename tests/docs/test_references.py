"""All that the docs name exists: pages, headings, files, commands, flags, variables and routes."""

import json
import re
import tomllib
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
import typer.main
import yaml

from tests.docs.pages import BLOCKS, COMMANDS, PAGES, README, ROOT, SPANS
from tokenbus.cli.app import STAGES, app
from tokenbus.cli.bench.workloads import WORKLOADS
from tokenbus.cli.command_line import ServerCommand
from tokenbus.cli.peer_flags import PEER_FLAGS
from tokenbus.cli.settings_parser import parse_settings
from tokenbus.gateway.api.routes import dialects
from tokenbus.infra.settings import FLAGS, variable_of

FOLDERS = (
    "benchmarks",
    "cli",
    "docs",
    "examples",
    "gateway",
    "infra",
    "kernels",
    "schemas",
    "stages",
    "tests",
)
TREE = [f"/{path.relative_to(ROOT)}" for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
NOT_IN_THE_TREE = ("jetstream/", "hosted_vllm/")
PASSES_ON = "Other flags go to `serve`"
OTHERS_FLAGS = {"--no-deps"}
"""pip's, where the text names them without their program."""

CLI = typer.main.get_command(app)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
ROUTE = re.compile(r"(?:^(GET|POST|DELETE) |:8000|^(?=/v\d/))(/[^\s?,]+)")
TEXTS = [*SPANS, *COMMANDS]


def flags_in_source(*paths):
    return {flag for path in paths for flag in re.findall(r'"(--[a-z0-9-]+)"', path.read_text())}


def flags_of(name):
    if name == "requirements":  # It has a parser of its own.
        return flags_in_source(ROOT / "cli" / "requirements.py")
    command = CLI.commands.get(name, CLI)
    own = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    return {"--help", *own, *(PEER_FLAGS if isinstance(command, ServerCommand) else ())}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES.values():
        for link in (parts for parts in map(urlsplit, page.links) if not parts.scheme):
            target = (page.path.parent / link.path).resolve() if link.path else page.path
            if not target.exists() or (link.fragment and link.fragment not in PAGES[target].anchors):
                broken.append(f"{page}: {link.geturl()}")
    assert broken == []


def test_the_readme_links_to_every_page():
    assert {page.name for page in PAGES.values()} - {link.partition("#")[0] for link in README.links} == {
        README.name
    }


def test_every_file_that_is_named_exists():
    """A path that begins in the root is whole. Any other is the end of one, since its section says where."""
    missing = []
    for code in TEXTS:
        for word in re.findall(r"(?<!\S)[a-z_][\w./-]*(?!\S)", code.text):
            folder, slash, _ = word.partition("/")
            if slash and folder in (*FOLDERS, "src"):
                found = (ROOT / word).exists()
            elif word.endswith((".py", "/")) and word not in NOT_IN_THE_TREE:
                found = any(path.endswith(f"/{word.rstrip('/')}") for path in TREE)
            else:
                continue
            if not found:
                missing.append(f"{code}: {word}")
    assert missing == []


def test_every_command_and_flag_that_is_named_exists():
    anywhere = {flag for name in ("", *CLI.commands) for flag in flags_of(name)}
    anywhere |= flags_in_source(*ROOT.glob("benchmarks/**/*.py")) | OTHERS_FLAGS
    unknown = []
    for code in TEXTS:
        text = code.text.partition(" | ")[0]
        if ours := re.match(r"(?:\w+=\S+ )*(?:tokenbus|\./run(?= serve)) ([a-z][a-z-]*)", text):
            known = flags_of(ours[1])
            unknown += [f"{code}: {ours[1]}"] * (ours[1] not in CLI.commands)
        elif script := re.match(r"python (?:-m )?((?:benchmarks|tests)[\w./]+)", text):
            stem = ROOT / script[1].removesuffix(".py").replace(".", "/")
            source = stem / "__main__.py" if stem.is_dir() else stem.with_suffix(".py")
            known = flags_in_source(source).union(
                flags_of("serve") if PASSES_ON in source.read_text() else ()
            )
        elif text.startswith("--") or text.partition(" ")[0] in CLI.commands:
            known = anywhere
        else:
            continue
        unknown += [f"{code}: {flag}" for flag in FLAG.findall(text) if flag not in known]
    assert unknown == []


def test_every_variable_that_is_named_is_read():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py") if path.parent.name != "docs")
    known = {*map(variable_of, FLAGS), *re.findall(r"TOKENBUS_TEST_\w+", tests)}
    named = {name for code in TEXTS for name in re.findall(r"TOKENBUS_\w*[A-Z]\b", code.text)}
    assert named - known == set()


def test_every_route_that_is_named_is_served():
    routes = [route for api in dialects(Mock()) for route in api.routes]
    unknown = []
    for code in TEXTS:
        for method, path in ROUTE.findall(code.text):
            served = [route for route in routes if route.path_regex.match(path)]
            # Without a method, it may stand for the routes below it.
            below = not method and any(route.path.startswith(f"{path}/") for route in routes)
            if not below and not any(not method or method in route.methods for route in served):
                unknown.append(f"{code}: {method} {path}")
    assert unknown == []


def long_running():
    for command in COMMANDS:
        words = command.arguments_of("tokenbus", "./run")
        if words and words[0] in ("serve", "stage", "bench", "run-batch"):
            yield pytest.param(words, id=str(command))


@pytest.mark.parametrize("words", list(long_running()))
def test_a_command_that_is_too_big_to_run_has_values_that_it_accepts(words, monkeypatch):
    for field in FLAGS:
        monkeypatch.delenv(variable_of(field), raising=False)
    name, *arguments = words
    context = CLI.commands[name].make_context(name, arguments)
    given = context.params
    if name == "bench":
        assert set(given["workloads"]) <= set(WORKLOADS)
    else:
        assert given.pop("name") in STAGES or name != "stage"
        assert context.meta[ServerCommand.__module__].problems == []
        parse_settings({flag: value for flag, value in given.items() if flag in FLAGS and value != ()})


def test_every_block_says_its_language_and_parses_in_it():
    parsers = {"json": json.loads, "toml": tomllib.loads, "yaml": yaml.safe_load}
    for block in BLOCKS:
        assert block.language in (*parsers, "python", "sh", "console", "text"), str(block)
        if block.language in parsers:
            assert isinstance(parsers[block.language](block.text), dict), str(block)
