import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from tests.cli.debugging import tokenbus
from tokenbus.__main__ import main
from tokenbus.cli import serve, stage
from tokenbus.cli.flag_values import join_keys
from tokenbus.cli.settings_parser import flag_of
from tokenbus.infra.errors import UsageError
from tokenbus.infra.redaction import without_secrets
from tokenbus.infra.settings import (
    DEMO_MODEL,
    FLAGS,
    Settings,
    SpeculativeConfig,
    to_environment,
)


def test_vllms_spellings_are_accepted(parse):
    words = (
        "org/model --dtype half --max_model_len 32K --max-num-batched-tokens=2k --no-enable-prefix-caching"
    )
    assert parse(*words.split()) == Settings(
        model="org/model",
        dtype="float16",
        max_model_len=32768,
        max_num_batched_tokens=2000,
        enable_prefix_caching=False,
    )


def test_vllms_flags_for_what_is_done_anyway_are_accepted(parse):
    words = "--enable-auto-tool-choice --reasoning-parser auto --enable_chunked_prefill"
    assert parse(*words.split(), "-tp", "1") == parse("--tensor-parallel-size=1") == Settings()


@pytest.mark.parametrize(
    ("words", "method", "model", "tokens"),
    [
        ('--speculative-config {"method":"qwen3_next_mtp","num_speculative_tokens":2}', "mtp", None, 2),
        ('--speculative_config={"model":"org/small"}', "draft_model", "org/small", 3),
        ('--speculative-config {"model":"ngram","prompt_lookup_max":4}', "ngram", None, 3),
        ("--speculative-config.model 7 --speculative-config.num-speculative-tokens=5", "draft_model", "7", 5),
        (
            '--speculative-config.num_speculative_tokens 1 --speculative-config {"method":"mtp"}',
            "mtp",
            None,
            1,
        ),
        ("--speculative-config.method none", "none", None, 3),
        ('--speculative-config {"model":"small","draft_tensor_parallel_size":1}', "draft_model", "small", 3),
        ("--speculative-ngram 4", "ngram", None, 4),
    ],
)
def test_drafts_are_asked_for_as_in_vllm(words, method, model, tokens, parse):
    expected = SpeculativeConfig(method=method, model=model, num_speculative_tokens=tokens)
    assert parse(*words.split()).speculation == expected


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--speculative-config mtp", "must be like"),
        ("--speculative-config.method guess", "not 'guess'"),
        ("--speculative-config.method draft_model", "takes a model"),
        ("--speculative-config.method ngram --speculative-config.model small", "takes a model"),
        ("--speculative-config.num_speculative_tokens 0", ">= 1"),
        ("--speculative-config.tokens 2", "unknown field `tokens`"),
        ("--speculative-config.method", "needs a value"),
        ("--speculative-config.method mtp --speculative-ngram 2", "only one"),
    ],
)
def test_drafts_that_are_asked_for_wrongly_are_refused(words, problem, parse):
    with pytest.raises(UsageError, match=problem):
        parse(*words.split())


def test_a_flag_beats_its_variable(parse):
    env = {"TOKENBUS_PORT": "9000", "TOKENBUS_HOST": "::1", "TOKENBUS_MODEL": "old"}
    assert parse("new", "--port", "9001", env=env) == Settings(model="new", port=9001, host="::1")


def test_pools_take_the_place_of_the_plain_executor_and_their_ports_count_up(parse):
    settings = parse("--replicas", "prefill=2,decode=1", "--transfer-port", "9000")
    own = [settings.of_executor(index) for index in range(len(settings.executor_modes))]
    assert [one.disaggregation_mode for one in own] == ["decode", "prefill", "prefill"]
    assert [one.transfer_port for one in own[1:]] == [9000, 9001]
    assert parse("--disaggregation-mode", "prefill", "-dp", "2").executor_modes == ["prefill"] * 2


def test_replicas_may_be_repeated_listed_or_a_variable(parse):
    repeated = parse("--replicas", "executor=2", "--replicas", "output_processor=3")
    listed = parse(env={"TOKENBUS_REPLICAS": "executor=2, output-processor=3"})
    assert repeated.replicas == listed.replicas == {"executor": 2, "output-processor": 3}


TEXTS = {
    "reasoning_effort_budgets": "low=7, high=-1",
    "lora_modules": "a=/x,b=org/name",
    "allowed_lora_dirs": "/x, /y",
    "allowed_origins": '["https://App.example:443/"]',
    "limit_mm_per_prompt": "image=2",
    "mm_processor_kwargs": '{"size": {"longest_edge": 512}}',
    "replicas": "executor=2,gateway=3",
    "data_dir": "~/data/",
}


def words_of(values):
    return [f"{flag_of(name)}={value}" for name, value in values.items()]


def test_lists_mappings_and_paths_are_parsed_once_and_shown_as_they_were_given(parse):
    settings = parse("--enable-lora", *words_of(TEXTS))
    assert {name: getattr(settings, name) for name in TEXTS} == {
        "reasoning_effort_budgets": {"low": 7, "high": -1},
        "lora_modules": {"a": "/x", "b": "org/name"},
        "allowed_lora_dirs": (Path("/x"), Path("/y")),
        "allowed_origins": {"https://app.example"},
        "limit_mm_per_prompt": {"image": 2},
        "mm_processor_kwargs": {"size": {"longest_edge": 512}},
        "replicas": {"executor": 2, "gateway": 3},
        "data_dir": Path.home() / "data",
    }
    assert without_secrets(settings) == without_secrets(Settings(enable_lora=True)) | TEXTS


@pytest.mark.parametrize("name", ["gateway", "executor"])
def test_a_worker_gets_its_servers_settings_exactly_and_only_a_gateway_the_keys(parse, monkeypatch, name):
    plain = {
        "tool_call_start": "",
        "reasoning_force": " Time is up.\n</think>\n",
        "served_model_name": "null",
        "gpu_memory_utilization": 0.5,
        "thinking_token_budget": 0,
        "retention_bytes": 2**40,
    }
    monkeypatch.setenv("TOKENBUS_API_KEY", "0123hush")
    settings = parse("--enable-lora", "--no-enable-prefix-caching", *words_of(plain | TEXTS))
    child, given = serve._replica(name, 0, 1, settings, Path("model"), None), []
    monkeypatch.delenv("TOKENBUS_API_KEY")
    monkeypatch.setattr(stage, "run_supervised", lambda _, settings: given.append(settings))
    monkeypatch.setattr(sys, "argv", child.command[-3:])
    with patch.dict(os.environ, child.env):
        main()
    keyless = replace(settings, api_key=None, allow_unauthenticated=True)
    assert given == [settings if name == "gateway" else keyless]
    assert {field: getattr(given[0], field) for field in plain} == plain
    assert "hush" not in str(child) + str(child.env)  # So the settings are the only way to the key.


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--port 70000", "--port .* <= 65535"),
        ("--max-num-seqs 0", "--max-num-seqs .* >= 1"),
        ("--max-model-len long", "--max-model-len .* whole number"),
        ("--gpu-memory-utilization nan", "--gpu-memory-utilization .* number"),
        ("--thinking-token-budget -2", ">= -1"),
        ("--dtype int4", "one of auto, bfloat16"),
        ("--api-key=", "--api-key .* some text"),
        ("--api-key one same --admin-key same", "--admin-key must differ"),
        ("--api-key=same --admin-key=same", "--admin-key must differ"),
        ("--replicas executor", "--replicas must be STAGE=N"),
        ("--replicas executor=0", "--replicas must be STAGE=N"),
        ("--replicas broker=2", "STAGE is one of gateway"),
        ("--retention-bytes 1M", "--retention-bytes .* >= 268435456"),
        ("--retention-seconds 30m", "--retention-seconds .* whole number"),
        ("--sync-writes --nats-url nats://127.0.0.1:1", "sync_interval: always"),
        ("--port 8k", "--port .* whole number"),
        ("--retention-seconds 0 --log-prompts", "Give only one"),
        ("--retention-seconds -1", "--retention-seconds"),
        ("--reasoning-effort-budgets low=few", "--reasoning-effort-budgets takes"),
        ("--allowed-origins=", "--allowed-origins .* some text"),
        ("--data-dir ~nobody-at-all/data", "user who does not exist"),
        ("--lora-modules a=/x", "needs --enable-lora"),
        ("-tp 3 --nnodes 2", "multiple of --nnodes"),
        ("-tp 2 --nnodes 2 --node-rank 2", "below --nnodes"),
        ("-tp 2 --nnodes 2 -dp 2", "one executor"),
        ("-tp 2 --nnodes 2 --master-addr 127.0.0.1:8262", "as --master-port"),
        ("--standby false", "opposite is --no-standby"),
        ("-tp 2 --headless", "--node-rank above 0"),
        ("-tp 2 --enable-lora", "Adapters cannot be split"),
        ("-dp 2 --replicas prefill=1,decode=1", "only one of --data-parallel-size"),
        ("--replicas prefill=2 --transfer-port 65535", "from --transfer-port up"),
        ("-dp 2 --replicas executor=3", "only one of --data-parallel-size"),
        ("--reasoning-parser granite", "--reasoning-start"),
        ("--max-model-len -1 --num-gpu-blocks-override 9", "cannot be auto"),
        ("one --model two", "Two models"),
        ("--block-size 1 --kv-cache-dtype nvfp4", "--kv-cache-dtype .* --block-size must be one of 16"),
        ("--device tpu", "--device tpu is not known"),
        ("--device cuda:first", "--device cuda:first is not known"),
        ("--device cuda:1 --dtype float64", "CPU only"),
        ("--reasoning-start <a>", "go together"),
        ("--reasoning-end </a>", "go together"),
        ("--reasoning-start= --reasoning-end x", "cannot be empty"),
        ("--hf-overrides.classifier_from_token no", "in --hf-overrides is not supported"),
        ("--probe-port 65532", "from --probe-port up"),
    ],
)
def test_a_bad_value_is_refused_by_name(parse, words, problem):
    with pytest.raises(UsageError, match=problem):
        parse(*words.split())


@pytest.mark.parametrize(
    "words",
    [
        "serve --prot 1",
        "serve --port abc",
        "serve --allowed-origins ftp:",
        "stage broker",
        "stage executor --replicas executor=4",
        "backlog --since soon",
        "tail --since soon",
        "bench everything",
    ],
)
def test_a_wrong_command_line_is_one_line_and_exit_code_2(words):
    done = tokenbus(*words.split())
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("key", ["hush\n", " hush", "hush\x1b", "hush\udcff"])
def test_a_key_that_no_client_could_send_is_refused_and_not_shown(parse, key):
    with pytest.raises(UsageError, match="TOKENBUS_ADMIN_KEY") as caught:
        parse("--admin-key", key)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("words", "keys", "model"),
    [
        ("--api-key a b c", "a b c", DEMO_MODEL),
        ("org/m --api_key a b/c a --port 1", "a b/c", "org/m"),
        ("--model org/m --api-key a b/c", "a b/c", "org/m"),
        ("--api-key a b org/m", "a b", "org/m"),
        ("--api-key a org/m", "a", "org/m"),
        ("--api-key a gpt2", "a", "gpt2"),
        ("--api-key a /tmp", "a", "/tmp"),
        ("--api-key=a m", "a", "m"),
        ("--model m --api-key a m", "a", "m"),
        ("--api-key a/b", "a/b", DEMO_MODEL),
        ("--api-key -a,b", "-a,b", DEMO_MODEL),
        ('--api-key ["a","b"]', '["a","b"]', DEMO_MODEL),
        ("--api-key a b --api-key c d", "c d", DEMO_MODEL),
    ],
)
def test_several_keys_are_taken_as_vllm_takes_them_and_a_model_may_follow(parse, words, keys, model):
    settings = parse(*words.split())
    assert (settings.api_keys, settings.model) == (keys.split(), model)


def test_the_variable_has_a_key_on_each_line(parse):
    assert parse(env={"TOKENBUS_API_KEY": "a, b\nc\n"}).api_keys == ["a, b", "c"]
    with pytest.raises(UsageError, match="some text"):
        parse(env={"TOKENBUS_API_KEY": "\n"})


def test_a_stage_may_follow_the_keys():
    assert join_keys(["stage", "--api-key", "a", "b", "gateway"]) == ["stage", "--api-key", "a\nb", "gateway"]


def test_reading_a_command_line_imports_nothing_slow():
    script = "import sys, tokenbus.cli.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert {"asyncio", "nats", "numpy", "rich", "tokenbus.stages"}.isdisjoint(loaded)


def test_the_manual_lists_exactly_the_flags():
    manual = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
    listed = re.findall(r"^\| `(--[a-z-]+)", manual, re.MULTILINE)
    assert sorted(listed) == sorted(map(flag_of, FLAGS))


def test_the_longest_inline_template_reaches_a_worker():
    template = "".join(f'{{{{ "你好 {line}" }}}}\n' for line in range(6000))
    assert len(template.encode()) > 110_000
    script = "from tokenbus.infra.settings import *; print(inherited_settings().chat_template, end='')"
    env = os.environ | to_environment(Settings(chat_template=template))
    assert subprocess.check_output([sys.executable, "-P", "-c", script], env=env, text=True) == template
