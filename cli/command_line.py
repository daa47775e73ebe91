"""Reads a server's command line, in our words, vLLM's or SGLang's, and the files that its --config names.

`translate` rewrites it in our own flags for typer, and notes what it ignores or refuses. `read_settings` then
reports those problems together with the values', so that one correction is enough.
"""

import difflib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import typer
from msgspec.structs import replace
from typer.core import TyperCommand

from tokenbus.cli.flag_values import JSON_OBJECTS, STAGES, join_keys, join_modules, json_object, media_limits
from tokenbus.cli.peer_flags import PEER_FLAGS, Arity, Flags, PeerFlag, reconcile
from tokenbus.cli.settings_parser import REPEATABLE, check_settings, flag_of, hide_secrets, unused_flags
from tokenbus.infra.errors import Problems, StartupError, UsageError
from tokenbus.infra.settings import Settings, variable_of
from tokenbus.schemas.codec import UNREADABLE

JSON_FLAGS = (*JSON_OBJECTS, "speculative_config", "limit_mm_per_prompt", "mm_processor_kwargs", "grammars")
"""Each also takes `--FLAG.KEY VALUE`."""
LIST_FLAGS = ("allowed_media_domains", "limit_mm_per_prompt", "served_model_name")
"""In vLLM these take several words. Here they do once the model is named, which could be the next word."""
HEADINGS = {
    "model": "The model",
    "reasoning_parser": "Thinking",
    "device": "The executor",
    "tensor_parallel_size": "Several GPUs",
    "enable_lora": "Adapters",
    "allowed_media_domains": "Images",
    "host": "HTTP",
    "enable_log_requests": "Observability",
    "replicas": "Processes",
    "data_dir": "The bus",
    "config": "Other options",
}
"""The sections of --help, by the first flag of each."""
HELP_WIDTH = 120


class Option(NamedTuple):
    """One spelling of one of the command's own flags."""

    field: str
    switch: bool | None = None
    """The value that it sets. None if it takes one."""


class Entry(NamedTuple):
    """A flag as it was given."""

    name: str
    key: str
    """What followed a dot."""
    values: list[str]


@dataclass
class Translation:
    options: dict[str, Option]
    takes_model: bool
    """Whether the command's argument is the model."""
    arguments: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    ignored: dict[str, list[str]] = field(default_factory=dict)
    """The names of the ignored flags, by the reason."""
    spellings: dict[str, str] = field(default_factory=dict)
    """For each of our flags that was given under a peer's name, that name."""

    def translate(self, words: list[str]) -> list[str]:
        entries = list(self._split(words))
        flags: Flags = {}
        for entry in entries:
            if entry.name == "--config" and entry.values:
                flags |= self._from_file(entry.values[0])
        given = self._flags_of(entries)
        if (
            self.takes_model
            and self.arguments
            and given.setdefault("model", self.arguments[0]) != self.arguments[0]
        ):
            self.problems.append(
                f"Two models were given, {self.arguments[0]} and {given['model']}. Give one."
            )
        flags |= given
        reconcile(flags, self.notes, self.problems)
        names = {self.options[name]: name for name in sorted(self.options, key=len)}
        own = [
            names[Option(name, value)] if isinstance(value, bool) else f"{names[Option(name)]}={value}"
            for name, value in flags.items()
        ]
        return [*own, "--", *self.arguments]

    def ignore(self, name: str, reason: str) -> None:
        if name not in self.ignored.setdefault(reason, []):
            self.ignored[reason].append(name)

    def _split(self, words: list[str]) -> Iterator[Entry]:
        rest, has_model = list(words), False
        while rest:
            word = rest.pop(0)
            if word == "--":
                self.arguments += rest
                return
            if not word.startswith("-"):
                self.arguments.append(word)
                continue
            flag, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
            name, _, key = flag.partition(".")
            name, values = name.replace("_", "-"), [value] if equals else []
            arity = self._arity(name, has_model=has_model or bool(self.arguments))
            # The value of a flag of ours may begin with dashes, as a key may.
            is_free = name in self.options and not key
            if arity != "switch" and not equals and rest and (is_free or not rest[0].startswith("--")):
                values.append(rest.pop(0))
            elif arity == "switch" and not equals and rest and rest[0].lower() in ("true", "false"):
                values.append(rest.pop(0))  # or it would be taken for the model
            while arity == "values" and not equals and rest and not rest[0].startswith("-"):
                values.append(rest.pop(0))
            has_model |= self.takes_model and name in ("--model", "--model-path")
            yield Entry(name, key, values)

    def _arity(self, name: str, *, has_model: bool) -> Arity:
        if option := self.options.get(name):
            if option.switch is not None:
                return "switch"
            return "values" if has_model and option.field in LIST_FLAGS else "value"
        return peer.arity if (peer := _peer_flag(name)) else "values"

    def _flags_of(self, entries: list[Entry]) -> Flags:
        flags: Flags = {}
        for entry in entries:
            try:
                for path, value in self._meaning(entry).items():
                    _assign(flags, path, value)
            except UsageError as error:
                self.problems.append(str(error))
        return flags

    def _meaning(self, entry: Entry) -> Flags:
        name, key, values = entry
        option, peer = self.options.get(name), _peer_flag(name)
        if not (option or peer):
            raise UsageError(self._unknown(name))
        if not option and peer and peer.refusal and (key or not values or values[0] not in peer.values):
            value = "".join(f" {one}" for one in values if peer.values)  # Any other's may be a secret.
            raise UsageError(f"{name}{value} is not supported: {peer.refusal}.")
        if (self._arity(name, has_model=False) == "switch") == bool(values):
            if not values:
                raise UsageError(f"{name}{'.' * bool(key)}{key} needs a value.")
            opposite = f" Its opposite is --no-{name[2:]}." * (f"--no-{name[2:]}" in self.options)
            raise UsageError(f"{name} takes no value.{opposite}")
        if option:
            flags = {option.field: _value_of(option, values)}
        else:
            assert peer is not None
            flags = peer.means(",".join(values))
            self.spellings |= {flag_of(path.partition(".")[0]): name for path in flags}
            if peer.note:
                self.ignore(name, peer.note)
        if key and not all(path.partition(".")[0] in JSON_FLAGS for path in flags):
            raise UsageError(f"{name} is not JSON, and has no key {key}.")
        return {f"{path}.{key}" if key else path: value for path, value in flags.items()}

    def _unknown(self, name: str) -> str:
        known = [*self.options, *(one for one, peer in PEER_FLAGS.items() if peer.values or not peer.refusal)]
        longer = [one for one in known if one.startswith(name)]
        like = longer if len(longer) == 1 else difflib.get_close_matches(name, known, n=1, cutoff=0.83)
        advice = f"Correct it, if {like[0]} was meant, or leave it out" if like else "Leave it out"
        return f"{name} is not a flag that tokenbus knows. {advice}. See --help."

    def _from_file(self, path: str) -> Flags:
        """A variable beats the file, since that is where `hide_secrets` moves the command line's keys."""
        try:
            entries = [self._entry_of(name, value) for name, value in _read_yaml(path).items()]
        except UsageError as error:
            self.problems.append(str(error))
            return {}
        flags = self._flags_of([entry for entry in entries if entry])
        if flags.pop("config", None):
            self.problems.append(f"{path} names another file. Give --config once for each.")
        return {name: value for name, value in flags.items() if not os.environ.get(variable_of(name))}

    def _entry_of(self, flag: str, value: Any) -> Entry | None:
        name, _, key = flag.partition(".")
        name = "--" + name.lstrip("-").replace("_", "-")
        if value is None:
            return None
        if isinstance(value, bool) and not key and self._arity(name, has_model=False) == "switch":
            opposite = f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"
            if value or opposite in self.options:
                return Entry(name if value else opposite, "", [])
            return None
        if isinstance(value, list) and not key and name not in ("--allowed-methods", "--allowed-headers"):
            return Entry(name, key, [_text(one) for one in value])
        return Entry(name, key, [_text(value)])


def _peer_flag(name: str) -> PeerFlag | None:
    """vLLM has a --no- form of each switch. That of one which is ignored or refused asks for nothing."""
    positive = PEER_FLAGS.get(name.replace("--no-", "--", 1))
    if name in PEER_FLAGS or positive is None or positive.arity != "switch":
        return PEER_FLAGS.get(name)
    return PeerFlag("switch", note=positive.note) if positive.note or positive.refusal else None


def _value_of(option: Option, values: list[str]) -> str | bool:
    if option.switch is not None:
        return option.switch
    if len(values) > 1 and option.field == "served_model_name":
        raise UsageError(f"--served-model-name takes one name. Keep {values[0]}, and have clients use that.")
    return ("\n" if option.field == "api_key" else ",").join(values)


def _assign(flags: Flags, path: str, value: Any) -> None:
    """A later flag replaces an earlier one, but keys of JSON and entries of a repeatable flag add up."""
    name, *keys = path.split(".")
    if name in REPEATABLE and name in flags:
        value = f"{flags[name]},{value}"
    elif keys or (name in JSON_FLAGS and name in flags):
        whole = inner = _keys_of(name, flags.get(name, "{}"))
        for key in keys[:-1]:
            if not isinstance(inner.setdefault(key, {}), dict):
                raise UsageError(f"The key {key} of {flag_of(name)} is given both as a value and with keys.")
            inner = inner[key]
        if not keys:
            whole |= _keys_of(name, value)
        elif name == "speculative_config":  # Its parser knows each key's type, and a model may be named 7.
            inner[keys[-1].replace("-", "_")] = value
        else:
            inner[keys[-1].replace("-", "_")] = _json_or_text(value)
        value = json.dumps(whole)
    flags[name] = value


def _keys_of(name: str, text: str) -> dict[str, Any]:
    return dict(media_limits(text)) if name == "limit_mm_per_prompt" else json_object(name, text)


def _json_or_text(text: str) -> Any:
    try:
        return msgspec.json.decode(text.lower() if text in ("True", "False") else text)
    except UNREADABLE:
        return text


def _text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, default=str)
    except (ValueError, TypeError):
        raise UsageError("A value in the file of --config cannot be written as JSON.") from None


def _read_yaml(path: str) -> dict[str, Any]:
    import yaml

    try:
        content = Path(path).expanduser().read_bytes()
        typed, texts = yaml.safe_load(content), yaml.load(content, yaml.BaseLoader)
    except (OSError, RuntimeError, ValueError, yaml.YAMLError) as error:
        # YAML's own message quotes the line, which may have a key.
        mark = getattr(error, "problem_mark", None)
        reason = (
            getattr(error, "strerror", None) or f"it is not YAML{f' at line {mark.line + 1}' if mark else ''}"
        )
        raise UsageError(f"Cannot read --config {path} ({reason}).") from None
    if not isinstance(typed, dict):
        raise UsageError(f"--config {path} must have lines such as `max-model-len: 8192`.")
    return {str(name): _as_written(value, texts.get(name, value)) for name, value in typed.items()}


def _as_written(value: Any, text: Any) -> Any:
    """YAML would make the number 83 of the key or revision `0123`."""
    if isinstance(value, list):
        return [*map(_as_written, value, text)]
    return value if value is None or isinstance(value, bool | dict) else text


class ServerCommand(TyperCommand):
    """A command that is `with_settings`. It must call `read_settings`, which reports what is wrong."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """In plain sections, since typer's one table leaves the text of so many flags a narrow column."""
        formatter.width = max(min(shutil.get_terminal_size((HELP_WIDTH, 0)).columns, HELP_WIDTH), 80) - 2
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        sections: dict[str, list[tuple[str, str]]] = {}
        heading = "Arguments"
        for one in self.get_params(ctx):
            heading = HEADINGS.get(one.name or "", heading)
            if record := one.get_help_record(ctx):
                names = re.sub(r"--(\S+) / --no-\S+", r"--[no-]\1", record[0])
                sections.setdefault(heading, []).append((names, record[1]))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=36)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: dict[str, Option] = {}
        for one in self.get_params(ctx):
            if one.param_type_name == "option" and one.name:
                options |= dict.fromkeys(one.opts, Option(one.name, getattr(one, "is_flag", False) or None))
                options |= dict.fromkeys(one.secondary_opts, Option(one.name, False))
        ctx.meta[__name__] = translation = Translation(options, takes_model=self.name != "stage")
        words = translation.translate(join_modules(join_keys([self.name or "", *args]))[1:])
        try:
            return super().parse_args(ctx, words)
        except typer.TyperException as error:
            if not translation.problems:
                raise
            raise Problems.of([*map(UsageError, [*translation.problems, error.format_message()])]) from None


def read_settings(context: typer.Context, flags: dict[str, Any], *, starts_all: bool = False) -> Settings:
    """Raises every problem at once. Otherwise it takes secrets off the command line, and shows the notes.

    `starts_all` is for a command that starts every stage.
    """
    translation: Translation = context.meta[__name__]
    key = os.environ.pop("VLLM_API_KEY", None)  # or the workers would inherit it
    if key and starts_all and flags["api_key"] is None:
        flags = flags | {"api_key": key}
        translation.notes.append("Clients need the key in VLLM_API_KEY.")
    settings, errors = check_settings(flags)
    problems: list[StartupError] = [*map(UsageError, translation.problems)]
    for error in errors:
        spelling = translation.spellings.get(str(error).partition(" ")[0])
        problems.append(UsageError(f"{spelling}: {error}") if spelling else error)
    if starts_all:
        problems += _problems_at_start(settings)
    elif settings.fits_context:
        problems.append(UsageError("--max-model-len auto is for `serve`. Give the number that it printed."))
    if problems:
        raise Problems.of(problems)
    hide_secrets(flags)
    for reason, *names in unused_flags(settings):
        for name in names:
            if flags[name] is not None and variable_of(name) not in os.environ:  # It may be meant for others.
                translation.ignore(translation.spellings.get(flag_of(name), flag_of(name)), reason)
    ignored = [f"Ignoring {', '.join(names)}: {reason}." for reason, names in translation.ignored.items()]
    for note in (*translation.notes, *ignored, *_misspelled_keys(settings.hf_overrides)):
        print("note:", note, file=sys.stderr)
    return settings


def _misspelled_keys(overrides: dict[str, Any]) -> Iterator[str]:
    """A config's keys are attributes. Those of a table in it, such as `id2label`, may be any text."""
    for key, value in overrides.items():
        if not key.isidentifier():
            *outer, meant = re.sub(r"[^\w.]+", "_", key.strip("- ")).split(".")
            meant = " inside ".join([meant, *reversed(outer)])
            advice = f" Correct it, if {meant} was meant." if meant != key else ""
            yield f"The key {key!r} in --hf-overrides has no effect, since it is no attribute's name.{advice}"
        elif isinstance(value, dict) and key.endswith(("_config", "rope_scaling", "rope_parameters")):
            yield from _misspelled_keys(value)


def _problems_at_start(settings: Settings) -> Iterator[StartupError]:
    """What the stages would refuse one by one, as far as it can be known without the model."""
    from tokenbus.infra.process.listener import check_exposure
    from tokenbus.stages.formats import choose
    from tokenbus.stages.model.files import chat_templates
    from tokenbus.stages.model.generation_config import given_defaults

    counts = settings.replicas | {"executor": len(settings.executor_modes)}
    processes = sum(counts.get(stage, 1) for stage in STAGES)
    if (settings.probe_port or 0) + processes > 2**16 and not settings.node_rank:
        yield UsageError("Each process takes a port from --probe-port up. Give a lower one.")
    checks: list[Callable[[], object]] = [
        lambda: choose(settings.tool_call_parser, ""),
        lambda: given_defaults(replace(settings, override_generation_config={})),
        lambda: given_defaults(replace(settings, generation_config="auto")),
    ]
    if settings.chat_template:
        checks.append(lambda: chat_templates(settings, Path()))
    if (
        settings.host in ("0.0.0.0", "::")
        and settings.replicas.get("gateway") != 0
        and not settings.node_rank
    ):
        checks.append(lambda: check_exposure(settings, settings.host))
    for check in checks:
        try:
            check()
        except StartupError as error:
            yield error
