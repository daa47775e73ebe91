"""vLLM's and SGLang's command lines, against the same in our own flags."""

import json
import re
import shlex
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from tests.cli.debugging import tokenbus
from tests.cli.recipes import RECIPES, YAML
from tests.support.servers import TINY, Server, model_with
from tokenbus.cli.app import app
from tokenbus.cli.fit_context import fit_context
from tokenbus.cli.peer_flags import PEER_FLAGS
from tokenbus.cli.settings_parser import flag_of
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import FLAGS, Settings


@pytest.fixture
def meaning(parse):
    return lambda line, **options: replace(parse(*shlex.split(line), **options), flag_texts={})


@pytest.fixture
def problems(meaning):
    def problems(line):
        with pytest.raises(StartupError) as caught:
            meaning(line)
        return [*map(str, getattr(caught.value, "errors", [caught.value]))]

    return problems


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", RECIPES)
def test_a_published_command_line_is_taken_or_says_what_to_change(name, meaning, problems):
    line, means, refused = RECIPES[name]
    Path("Llama3.3_Blackwell.yaml").write_text(YAML)
    if refused:
        assert all(part in problem for part, problem in zip(refused, problems(line), strict=True))
    else:
        model = next(word for word in line.split() if "/" in word)
        assert meaning(line) == meaning(f"{model} {means}")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--mem-fraction-static 0.7 --max-running-requests 8",
            "--gpu-memory-utilization .7 --max-num-seqs 8",
        ),
        ("--disable-radix-cache --disable-cuda-graph", "--no-enable-prefix-caching --enforce-eager"),
        ("--chunked-prefill-size 4096 --base-gpu-id 2", "--max-num-batched-tokens 4K --device cuda:2"),
        ("--chunked-prefill-size -1 --pp-size 1 --tool-call-parser auto", ""),
        ("--dp 2 --tp-size=2", "-dp 2 -tp 2"),
        ("-dp 2 -tp 2 --enable-expert-parallel", "-tp 4"),
        ("--tp 4 --dp 2 --enable-dp-attention", "-tp 4"),
        ("--tp 2 --tensor-parallel-size 4", "-tp 4"),
        ("--dist-init-addr [::1]:5000", "--master-addr ::1 --master-port 5000"),
        ("--api-server-count 2 --replicas executor=3", "--replicas gateway=2,executor=3"),
        ("--kv-cache-dtype fp8_e4m3 --dtype half", "--kv-cache-dtype fp8 --dtype float16"),
        ("--kv-cache-dtype bf16 -q awq_marlin", "--dtype bfloat16"),
        ("--model-path m --api-key a b/c --admin-api-key d", "m --api-key a b/c --admin-key d"),
        ("m --tokenizer m --task embed", "m --convert embed"),
        ("--sampling-defaults openai", "--generation-config vllm"),
        ("--lora-paths a=/x /y", "--enable-lora --lora-modules a=/x /y=/y"),
        ("""--lora-paths '{"lora_name": "a", "lora_path": "/x"}'""", "--enable-lora --lora-modules a=/x"),
        ("m --allowed-media-domains a.example b.example", "m --allowed-media-domains a.example,b.example"),
        ("--allowed-media-domains a.example m", "m --allowed-media-domains a.example"),
        ("--limit-mm-per-prompt video=1 --language-model-only", "--limit-mm-per-prompt image=0,video=1"),
        ("--hf-overrides.a.b 1 --rope-theta 5", """--hf-overrides '{"a": {"b": 1}, "rope_theta": 5}'"""),
        ("--default-chat-template-kwargs.on False", """--default-chat-template-kwargs '{"on": false}'"""),
        (
            "--speculative-algorithm NGRAM --speculative-num-draft-tokens 5",
            "--speculative-config.method ngram --speculative-config.num_speculative_tokens 4",
        ),
        (
            "--speculative-algorithm STANDALONE --speculative-draft-model-path d",
            "--speculative-config.model d",
        ),
        ("m --speculative-algo NEXTN --speculative-draft-model m", "m --speculative-config.method mtp"),
        ("--structured-outputs-config.backend xgrammar", ""),
        (
            """--structured-outputs-config '{"reasoning_parser": "gpt-oss", "enable_in_reasoning": false}'""",
            "--reasoning-parser openai_gptoss",
        ),
        ("""--speculative-config '{"method": "eagle3", "model": "d"}'""", ""),
    ],
)
def test_their_flags_mean_ours(theirs, ours, meaning):
    assert meaning(theirs) == meaning(ours)


def test_vllms_variable_guards_a_server_that_has_no_other_key(parse):
    assert parse(env={"VLLM_API_KEY": "theirs"}).api_keys == ["theirs"]
    assert "VLLM_API_KEY" in parse.notes and "theirs" not in parse.notes
    assert parse(env={"VLLM_API_KEY": "theirs", "TOKENBUS_API_KEY": "ours"}).api_keys == ["ours"]


def test_both_sources_of_sampling_defaults_are_checked(problems):
    folder, key = problems("--generation-config nowhere --override-generation-config.temprature 0.6")
    assert "--generation-config must" in folder and "temprature" in key


def test_tuning_is_noted_and_ignored_and_does_not_take_the_model(parse):
    words = "--cuda-graph-bs 1 2 -O3 -cc.mode=3 --no-async-scheduling m --enable-metrics --seed 1"
    assert parse(*words.split()) == Settings(model="m")
    tuning, seed = parse.notes.splitlines()
    assert re.findall(r" (-[\w-]+)", tuning) == ["--cuda-graph-bs", "-O", "-cc", "--no-async-scheduling"]
    assert "--seed" in seed


@pytest.mark.parametrize(
    ("given", "named", "needed"),
    [
        ("--transfer-host ::1 --transfer-port 9", "--transfer-host, --transfer-port", "--replicas prefill=1"),
        ("--disaggregation-bootstrap-port 9", "--disaggregation-bootstrap-port", "--replicas prefill=1"),
        ("--disaggregation-min-tokens 9", "--disaggregation-min-tokens", "--disaggregation-mode decode"),
        (
            "--disaggregation-mode decode --replicas prefill=1",
            "--disaggregation-mode",
            "--replicas executor=1",
        ),
        ("-tp 2 --dist-init-addr 127.0.0.1:9", "--dist-init-addr", "--nnodes 2"),
        ("-tp 2 --master-port 9", "--master-port", "--nnodes 2"),
        ("--max-loras 2 --max-lora-rank 8", "--max-loras, --max-lora-rank", "--enable-lora"),
        ("--max-log-len 9 --enable-log-requests", "--max-log-len", "--log-prompts"),
        ("--device cpu --mem-frac 0.5 --enforce-eager", "--mem-frac, --enforce-eager", "--device cuda"),
        ("--speculative-num-steps 2", "SGLang's --speculative flags", "--speculative-algorithm NEXTN"),
    ],
)
def test_a_flag_that_the_others_leave_without_effect_is_noted(given, named, needed, parse):
    parse(*given.split())
    [note] = parse.notes.splitlines()
    assert note.startswith(f"note: Ignoring {named}: ")
    parse(*given.split(), *needed.split())
    assert not parse.notes


@pytest.mark.parametrize(
    ("overrides", "key", "meant"),
    [
        ({"rope-scaling": {"factor": 4}, "id2label": {"0": "a"}}, "rope-scaling", "rope_scaling"),
        ({"text_config": {"rope_parameters": {"rope type": "yarn"}}}, "rope type", "rope_type"),
        ({"text_config.rope_theta": 5}, "text_config.rope_theta", "rope_theta inside text_config"),
    ],
)
def test_an_override_that_can_name_no_attribute_is_noted(overrides, key, meant, parse):
    assert parse("--hf-overrides", json.dumps(overrides)).hf_overrides == overrides
    [note] = parse.notes.splitlines()
    assert f"{key!r} in --hf-overrides has no effect" in note and f"if {meant} was meant" in note


def test_a_variable_without_effect_is_not_noted_since_other_workers_may_share_it(parse):
    parse(env={"TOKENBUS_TRANSFER_PORT": "9000"})
    assert not parse.notes


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--ssl-keyfile key.pem", "does not speak TLS"),
        ("--middleware my.Auth", "no middleware"),
        ("--structured-outputs-config.enable_in_reasoning True", "enable_in_reasoning is not supported"),
        ("--structured-outputs-config xgrammar", "must be a JSON object"),
        ("--pp-size 2", "multiply --tensor-parallel-size"),
        ("--scheduling-policy priority", "the reverse of vLLM"),
        ("--no-enable-auto-tool-choice", "not a flag"),
        ("--context-lenght 5", "--context-length was meant"),
        ("--context-length long", "--context-length: --max-model-len .* whole number"),
        ("--tp --port 1", "--tp needs a value"),
        ("--enforce-eager=false", "takes no value"),
        ("--port.x 1", "is not JSON"),
        ("--hf-overrides [1]", "must be a JSON object"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "both as a value and with keys"),
        ("m --served-model-name a b", "takes one name"),
        ("m --tokenizer other", "the model's own"),
        ("m --model-path other", "Two models"),
        ("--kv-cache-dtype bfloat16 --dtype half", "needs --dtype bfloat16"),
        ("--kv-cache-dtype fp8_e5m2", "one of auto, fp8"),
        ("--speculative-algorithm STANDALONE", "without a draft model"),
        ("--speculative-algorithm NEXTN --speculative-num-steps x", "1 or more"),
        ("--override-generation-config.temperature -1", ">= 0"),
        ("--override-generation-config.num_beams 2", "unknown field `num_beams`"),
        ("--generation-config absent", "a folder with a generation_config.json"),
        ("--tp x --nnodes 2", "whole number"),
        ("--config absent.yaml", "No such file"),
    ],
)
def test_what_cannot_be_honoured_is_one_problem(line, problem, problems):
    [only] = problems(line)
    assert re.search(problem, only)


def test_all_problems_are_listed_at_once_and_no_secret_is_shown():
    line = (
        "serve m --hf-token hush --new-key hush --tp 0 --dtype int4 --lora-modules a=/x "
        "--tool-call-parser pythonic --chat-template absent.jinja"
    )
    done = tokenbus(*line.split())
    named = [re.match(r"error: (--[a-z-]+)", line)[1] for line in done.stderr.splitlines()]
    assert sorted(named) == sorted(word for word in line.split() if word.startswith("--"))
    assert done.returncode == 2 and "hush" not in done.stderr


def test_a_file_yields_to_variables_and_flags(meaning):
    Path("a.yaml").write_text(
        "\ufeffmodel-path: old\r\ntp: 2\nport: 1\nmax_num_seqs: 2\nrevision: 0123\napi-key: [007, b]\n"
        "enable-prefix-caching: false\nenable-metrics: false\nchat-template:\n"
        "hf-overrides: {a: {b: 1.5}}\nallowed-methods: ['*']\n"
    )
    assert meaning("new --port 3 --config a.yaml", env={"TOKENBUS_MAX_NUM_SEQS": "4"}) == Settings(
        model="new",
        tensor_parallel_size=2,
        port=3,
        max_num_seqs=4,
        revision="0123",
        api_key="007\nb",
        enable_prefix_caching=False,
        hf_overrides={"a": {"b": 1.5}},
    )


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("port: 1\napi-key: hush: x", "not YAML at line 2"),
        ("", "must have lines"),
        ("api-key: !!python/name:os.hush", "not YAML"),
        ("ssl-keyfile: hush", "does not speak TLS"),
        ("config: b.yaml", "names another file"),
        ("enforce-eager: maybe", "takes no value"),
        ("hf-overrides: &a {a: *a}", "--config"),
    ],
)
def test_a_bad_file_is_explained_and_not_quoted(text, problem, problems):
    Path("a.yaml").write_text(text)
    [only] = problems("--config a.yaml")
    assert problem in only and "hush" not in only


def test_the_table_hides_none_of_our_flags_and_the_manual_has_all_of_it():
    assert PEER_FLAGS.keys().isdisjoint(map(flag_of, FLAGS))
    manual = (Path(__file__).parents[2] / "docs/switching.md").read_text()
    assert PEER_FLAGS.keys() - set(re.findall(r"`(-[\w-]+)", manual)) == set()


def test_help_has_our_flags_and_not_theirs():
    shown = CliRunner().invoke(app, ["serve", "--ssl-keyfile", "x", "--help"]).stdout
    shown = shown.partition("\nArguments:")[2]  # The summary names some of theirs.
    listed = set(re.findall(r"^  (?:-\w+, )?(--[a-z-]+)", shown.replace("[no-]", ""), re.MULTILINE))
    assert listed == {*map(flag_of, FLAGS), "--config", "--help"}


def test_a_server_takes_overrides_a_length_that_fits_and_sglangs_secret(tmp_path):
    """The model's whole context would need terabytes of cache."""
    model = model_with(tmp_path / "model", **TINY | {"head_dim": 256, "num_hidden_layers": 64})
    flags = {
        "--json-model-override-args": json.dumps({"max_position_embeddings": 2**25}),
        "--context-length": "auto",
        "--override-generation-config.max_new_tokens": "2",
        "--admin-api-key": "hush",
        "--page-size": "1",
    }
    words = [word for pair in flags.items() for word in pair]
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "CC": "no-such-compiler"}
    with Server(*model, *words, env=env) as server:
        [card] = server.http.get("/v1/models").json()["data"]
        assert 256 < card["max_model_len"] < 2**25
        assert f"Using --max-model-len {card['max_model_len']}\n" in server.log
        reply = server.http.post("/v1/completions", json={"prompt": "Hi", "ignore_eos": True}).json()
        assert reply["usage"]["completion_tokens"] == 2
        joining = Settings(model=model[1], nats_url=server.nats_url, fits_context=True)
        assert fit_context(joining, tmp_path / "unread").max_model_len == card["max_model_len"]
        assert "hush" not in psutil.Process(server.process.pid).cmdline()
        assert server.log.count("Ignoring --page-size") == server.log.count("Install gcc") == 1
