"""What each of vLLM's and SGLang's flags means here. Those that are our own too are in Settings.

A flag that only tunes their internals is noted and ignored. One that would change results, or that guards
the server, is honoured or refused. A flag that is in neither place is refused, since it could be either.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from tokenbus.cli.flag_values import MAX_DRAFTS
from tokenbus.infra.errors import UsageError
from tokenbus.infra.settings import variable_of
from tokenbus.schemas.codec import UNREADABLE

Flags = dict[str, Any]
"""By field of Settings. `FIELD.KEY` is one key of a field that is JSON."""
Arity = Literal["switch", "value", "values"]


class PeerFlag(NamedTuple):
    arity: Arity = "value"
    means: Callable[[str], Flags] = lambda _: {}
    """Our flags, given its value. Several values have commas between them."""
    note: str = ""
    """What the operator is told, if the flag is taken."""
    refusal: str = ""
    """Why it is refused and what to do instead, unless its value is one of `values`."""
    values: tuple[str, ...] = ()


TUNING = "tuning for another server's internals"


def _same_as(field: str) -> PeerFlag:
    return PeerFlag(means=lambda value: {field: value})


def _sets(**flags: Any) -> PeerFlag:
    return PeerFlag("switch", lambda _: flags)


def _refused(refusal: str, *, unless: str = "", arity: Arity = "value") -> PeerFlag:
    return PeerFlag(arity, refusal=refusal, values=tuple(unless.split()))


def _choice(refusal: str, **choices: Flags) -> PeerFlag:
    return PeerFlag(means=choices.__getitem__, refusal=refusal, values=tuple(choices))


def _rendezvous(address: str) -> Flags:
    host, _, port = address.rpartition(":")
    if not host:
        raise UsageError(f"--dist-init-addr must be HOST:PORT, not {address!r}.")
    return {"master_addr": host.strip("[]"), "master_port": port}


def _adapters(text: str) -> Flags:
    """SGLang's JSON has other keys than vLLM's, and a bare path is its own name."""
    entries = [
        re.sub(r'"lora_(name|path)"(?=\s*:)', r'"\1"', one) for one in re.findall(r"\{.*?\}|[^,]+", text)
    ]
    modules = (one if "=" in one or one[0] == "{" else f"{one}={one}" for one in entries)
    return {"enable_lora": True, "lora_modules": ",".join(modules)}


_HF_FILES = "only Hugging Face's files are read. Leave it out, and give a model that has them"
_NO_PLUGINS = "no plug-in is loaded. Leave it out"
_PROXY = "Leave it out, and do that in a reverse proxy"

_TABLE: dict[str, PeerFlag] = {
    # Other names for our flags
    "--model-path": _same_as("model"),
    "--context-length": _same_as("max_model_len"),
    "--json-model-override-args": _same_as("hf_overrides"),
    "--rope-scaling": _same_as("hf_overrides.rope_scaling"),
    "--rope-theta": _same_as("hf_overrides.rope_theta"),
    "--tp --tp-size --tensor-parallel": _same_as("tensor_parallel_size"),
    "--dp --dp-size": _same_as("data_parallel_size"),
    "--mem-fraction-static --mem-fraction --mem-frac": _same_as("gpu_memory_utilization"),
    "--max-running-requests": _same_as("max_num_seqs"),
    "--max-loras-per-batch": _same_as("max_loras"),
    "--admin-api-key": _same_as("admin_key"),
    "-q": _same_as("quantization"),
    "-sc": _same_as("speculative_config"),
    "--disable-radix-cache": _sets(enable_prefix_caching=False),
    "--disable-cuda-graph": _sets(enforce_eager=True),
    "--is-embedding": _sets(convert="embed"),
    "--log-requests": _sets(enable_log_requests=True),
    "--disable-log-requests": _sets(enable_log_requests=False),
    "--language-model-only": _sets(**{"limit_mm_per_prompt.image": "0"}),
    "--chunked-prefill-size": PeerFlag(means=lambda n: {} if n == "-1" else {"max_num_batched_tokens": n}),
    "--base-gpu-id": PeerFlag(means=lambda n: {} if n == "0" else {"device": f"cuda:{n}"}),
    "--api-server-count": PeerFlag(means=lambda n: {"replicas": f"gateway={n}"}),
    "--tokenizer-worker-num": PeerFlag(means=lambda n: {"replicas": f"tokenizer={n}"}),
    "--disaggregation-bootstrap-port": _same_as("transfer_port"),
    "--dist-init-addr --nccl-init-addr": PeerFlag(means=_rendezvous),
    "--lora-paths": PeerFlag("values", _adapters),
    "--sampling-defaults": _choice(
        "give model or openai", model={"generation_config": "auto"}, openai={"generation_config": "vllm"}
    ),
    "--task": _choice(
        "the model's files say what it does. Leave it out",
        auto={},
        generate={"runner": "generate"},
        embed={"convert": "embed"},
        classify={"runner": "pooling"},
        score={"runner": "pooling"},
    ),
    # What these mean depends on other flags. See `reconcile`.
    "--speculative-algorithm --speculative-algo": _same_as("algorithm"),
    "--speculative-draft-model-path --speculative-draft-model": _same_as("draft_model"),
    "--speculative-draft-model-revision": _same_as("draft_revision"),
    "--speculative-num-steps": _same_as("draft_steps"),
    "--speculative-num-draft-tokens": _same_as("verified_tokens"),
    "--enable-dp-attention": _sets(dp_attention=True),
    "--enable-expert-parallel -ep": _sets(expert_parallel=True),
    "--tokenizer --tokenizer-path": _same_as("tokenizer"),
    "--headless": _sets(headless=True),
    "--structured-outputs-config": _same_as("grammars"),
    # What is done anyway
    """--enable-auto-tool-choice --enable-chunked-prefill --enable-request-id-headers --enable-metrics
    --enable-prompt-tokens-details --enable-cache-report --enable-priority-scheduling --enable-multimodal
    --exclude-tools-when-tool-choice-none --disable-uvicorn-access-log --enable-reasoning""": PeerFlag(
        "switch"
    ),
    "--response-role": _refused("replies are the assistant's. Leave it out", unless="assistant"),
    "--allowed-headers": _refused("a page in --allowed-origins may send any header", unless='["*"]'),
    "--allowed-methods": _refused("a page in --allowed-origins may use any method", unless='["*"]'),
    "--chat-template-content-format": _refused(
        "each template gets the form that it can read. Leave it out", unless="auto string"
    ),
    "--tokenizer-mode --config-format": _refused(_HF_FILES, unless="auto hf"),
    "--pipeline-parallel-size --pp-size --pp -pp": _refused(
        "there is no pipeline parallelism. Leave it out, and multiply --tensor-parallel-size by it",
        unless="1",
    ),
    "--scheduling-policy": _refused(
        "`priority` always counts, and higher runs first, the reverse of vLLM. "
        "Leave it out, and have clients negate theirs",
        unless="fcfs",
    ),
    "--decode-context-parallel-size --dcp-size --dcp -dcp": _refused(
        "a sequence's cache is not split by position. Leave it out", unless="1"
    ),
    # Tuning
    """--async-scheduling --disable-custom-all-reduce --disable-log-stats --disable-cascade-attn --enable-eplb
    --disable-chunked-mm-input --disable-hybrid-kv-cache-manager --disable-mm-preprocessor-cache --enable-dbo
    --disable-frontend-multiprocessing --enable-flashinfer-autotune --skip-mm-profiling
    --disable-cuda-graph-padding --disable-piecewise-cuda-graph --disable-overlap-schedule --enable-p2p-check
    --disable-shared-experts-fusion --disable-flashinfer-autotune --enable-flashinfer-allreduce-fusion
    --enable-torch-compile --enable-mixed-chunk --enable-dp-lm-head --enable-two-batch-overlap
    --enable-symm-mem --enable-nccl-nvls --enable-hierarchical-cache --skip-server-warmup --sleep-on-idle
    --show-time-cost --no-enable-chunked-prefill --weight-loader-disable-mmap""": PeerFlag(
        "switch", note=TUNING
    ),
    """--attention-backend --attention-config --compilation-config -cc -O --optimization-level --swap-space
    --cpu-offload-gb --distributed-executor-backend --all2all-backend --moe-backend --guided-decoding-backend
    --max-cudagraph-capture-size --max-seq-len-to-capture --num-scheduler-steps --long-prefill-token-threshold
    --mm-encoder-tp-mode --mm-processor-cache-type --mm-processor-cache-gb --mamba-cache-mode --max-cpu-loras
    --gdn-prefill-backend --performance-mode --model-loader-extra-config --safetensors-load-strategy
    --stream-interval --uvicorn-log-level --log-level --log-level-http --decode-log-interval --page-size
    --prefill-attention-backend --decode-attention-backend --mm-attention-backend --sampling-backend
    --grammar-backend --lora-backend --moe-runner-backend --moe-a2a-backend --fp8-gemm-backend --deepep-mode
    --nsa-prefill-backend --nsa-decode-backend --dsa-prefill-backend --dsa-decode-backend --moe-dense-tp-size
    --expert-parallel-size --ep-size --ep --cuda-graph-max-bs --torch-compile-max-bs --max-prefill-tokens
    --schedule-policy --schedule-conservativeness --num-continuous-decode-steps --load-balance-method
    --max-mamba-cache-size --mamba-full-memory-ratio --mamba-scheduler-strategy --mamba-ssm-dtype
    --swa-full-tokens-ratio --hicache-ratio --hicache-size --speculative-eagle-topk --watchdog-timeout
    --mamba-ssm-cache-dtype --mamba-radix-cache-strategy --eplb-config --prefix-caching-hash-algo
    --max-num-partial-prefills --speculative-draft-attention-backend
    --disaggregation-transfer-backend --disaggregation-ib-device --dist-timeout --nccl-port""": PeerFlag(
        note=TUNING
    ),
    "--cuda-graph-bs --cuda-graph-sizes --cudagraph-capture-sizes --ignore-patterns": PeerFlag(
        "values", note=TUNING
    ),
    # Ignored, with something that the operator should know
    "--seed --random-seed": PeerFlag(note="only a request's own `seed` makes it repeatable"),
    "--enable-deterministic-inference": PeerFlag(
        "switch", note="our own model definitions are always batch-invariant on a GPU, and never on a CPU"
    ),
    "--log-requests-level": PeerFlag(note="the request log has prompts only with --log-prompts"),
    "--max-logprobs": PeerFlag(note="the limits on logprobs are fixed"),
    "--allowed-local-media-path": PeerFlag(note="no request can read a local file"),
    "--trust-request-chat-template": PeerFlag("switch", note="a request with a `chat_template` is refused"),
    "--enable-custom-logit-processor": PeerFlag(
        "switch", note="a request with one is refused. To limit thinking, send `thinking_token_budget`"
    ),
    # Refused for the server's safety
    "--ssl-keyfile --ssl-certfile --ssl-ca-certs --ssl-cert-reqs --ssl-ciphers": _refused(
        f"the server does not speak TLS. {_PROXY}"
    ),
    "--middleware": _refused(f"no middleware is loaded. {_PROXY}"),
    "--root-path --fastapi-root-path": _refused(f"no prefix is taken off paths. {_PROXY}"),
    "--disable-fastapi-docs": _refused(f"/openapi.json cannot be hidden. {_PROXY}", arity="switch"),
    "--allow-credentials": _refused("pages send a key, and no cookies. Leave it out", arity="switch"),
    "--uds": _refused("the server listens only on TCP. Give --host and --port"),
    "--hf-token": _refused("any user could read it in `ps`. Set HF_TOKEN", arity="values"),
    "--code-revision --tokenizer-revision": _refused("all files are of one revision. Give --revision"),
    "--max-queued-requests": _refused("give --max-concurrent-requests, which counts running requests too"),
    # Refused for what they would change
    "--download-dir": _refused("set HF_HUB_CACHE to that folder"),
    "--kv-cache-memory-bytes --max-total-tokens": _refused(
        "size the cache with --gpu-memory-utilization or --num-gpu-blocks-override"
    ),
    "--preferred-sampling-params": _refused(
        "give --override-generation-config, which /generate does not use"
    ),
    "--reasoning-config": _refused("give --reasoning-start, --reasoning-end and --reasoning-force"),
    "--pooler-config --override-pooler-config": _refused(
        "pooling follows the model's modules.json. Edit that"
    ),
    "--tool-parser-plugin --reasoning-parser-plugin": _refused(_NO_PLUGINS),
    "--logits-processors": _refused(_NO_PLUGINS, arity="values"),
    "--tool-server": _refused("the server runs no tools. Leave it out, and run them in the client"),
    "--kv-transfer-config": _refused("there are no KV connectors. For two pools, give --disaggregation-mode"),
    "--allow-auto-truncate": _refused("a prompt that is too long gets a 400. Leave it out", arity="switch"),
    "--skip-tokenizer-init": _refused("token ids are taken without it. Leave it out", arity="switch"),
    "--enable-force-include-usage": _refused(
        "leave it out, and have clients send `stream_options.include_usage`", arity="switch"
    ),
    "--return-tokens-as-token-ids": _refused(
        "leave it out, and have clients send `return_tokens_as_token_ids`", arity="switch"
    ),
    "--schedule-low-priority-values-first": _refused(
        "a higher `priority` runs first. Leave it out, and have clients negate theirs", arity="switch"
    ),
    "--enable-sleep-mode --enable-memory-saver": _refused(
        "an executor keeps its memory until it exits. Leave it out", arity="switch"
    ),
}
PEER_FLAGS = {name: flag for names, flag in _TABLE.items() for name in names.split()}


def reconcile(flags: Flags, notes: list[str], problems: list[str]) -> None:
    """Turns what depends on several flags into settings, in place."""
    if flags.pop("tokenizer", None) not in (None, flags.get("model")):
        problems.append("--tokenizer must be the model's own. Put its files in the model's folder.")
    if flags.get("tool_call_parser") == "auto":
        del flags["tool_call_parser"]
    if flags.pop("headless", False) and _given(flags, "node_rank", "0") == "0":
        problems.append("--headless is for a --node-rank above 0. To add workers, use --replicas gateway=0.")
    _reconcile_types(flags, notes, problems)
    _reconcile_gpus(flags, notes)
    _reconcile_grammars(flags, notes, problems)
    if "algorithm" not in flags and flags.keys() & _DRAFT_FLAGS:  # SGLang then ignores them too.
        notes.append("Ignoring SGLang's --speculative flags: they need --speculative-algorithm.")
    _drop_foreign_drafts(flags, notes)
    _reconcile_drafts(flags, problems)


_CACHE_TYPES = {"bf16": "bfloat16", "bfloat16": "bfloat16", "float16": "float16"}
_STORED_FORMATS = ("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors", "mxfp4")


def _reconcile_types(flags: Flags, notes: list[str], problems: list[str]) -> None:
    if (method := flags.get("quantization")) in _STORED_FORMATS:
        flags["quantization"] = "auto"
        notes.append(f"--quantization {method} is read as auto: the checkpoint says what its format is.")
    if cache := _CACHE_TYPES.get(flags.get("kv_cache_dtype", "")):
        if _given(flags, "dtype", "auto").replace("half", "float16") not in ("auto", cache):
            problems.append(f"--kv-cache-dtype {cache} needs --dtype {cache}, since the cache has that type.")
        flags |= {"kv_cache_dtype": "auto", "dtype": cache}


def _reconcile_gpus(flags: Flags, notes: list[str]) -> None:
    """Both spread one copy of the weights over their data-parallel ranks. Our executors each hold a copy."""
    attention, experts = flags.pop("dp_attention", False), flags.pop("expert_parallel", False)
    sizes = [_given(flags, f"{kind}_parallel_size", "1") for kind in ("tensor", "data")]
    if not (attention or experts) or not all(re.fullmatch(r"[0-9]{1,3}", size) for size in sizes):
        return
    ranks, copies = map(int, sizes)
    flag = "--enable-dp-attention" if attention else "--enable-expert-parallel"
    if copies == 1:
        notes.append(f"Ignoring {flag}: --tensor-parallel-size alone says how a model is split.")
        return
    gpus = ranks if attention else ranks * copies
    flags |= {"tensor_parallel_size": str(gpus), "data_parallel_size": "1"}
    notes.append(
        f"{flag} with {copies} data-parallel ranks is read as one executor with "
        f"--tensor-parallel-size {gpus}, which keeps one copy of the weights on the same GPUs."
    )


def _reconcile_grammars(flags: Flags, notes: list[str], problems: list[str]) -> None:
    """Some keys choose the library that runs grammars. The others, if set, change what a grammar allows."""
    flag = "--structured-outputs-config"
    try:
        config = msgspec.json.decode(flags.pop("grammars", "{}"), type=dict[str, Any])
    except UNREADABLE:
        problems.append(f"{flag} must be a JSON object.")
        return
    for key, value in config.items():
        if key in ("backend", "disable_fallback"):
            notes.append(f"Ignoring {flag}.{key}: {TUNING}.")
        elif value and key == "reasoning_parser":
            flags.setdefault(key, str(value))
        elif value:
            problems.append(f"{flag}.{key} is not supported. Leave it out.")


_DRAFT_FLAGS = ("draft_model", "draft_revision", "draft_steps", "verified_tokens")
_FOREIGN_DRAFTS = ("eagle", "eagle3", "medusa", "mlp_speculator", "suffix", "dflash")


def _drop_foreign_drafts(flags: Flags, notes: list[str]) -> None:
    """Drafts change only the speed, so a method that we lack is no reason to refuse."""
    if flags.get("draft_model") == flags.get("model"):
        flags.pop("draft_model", None)
    algorithm, method = flags.get("algorithm", "").lower(), None
    with suppress(*UNREADABLE):
        method = msgspec.json.decode(flags.get("speculative_config", ""), type=dict).get("method")
    # Without a draft model, SGLang's EAGLE and NEXTN run the checkpoint's own head.
    if "draft_model" in flags if algorithm in ("eagle", "nextn") else algorithm in _FOREIGN_DRAFTS:
        method = flags.pop("algorithm")
    elif method in _FOREIGN_DRAFTS:
        del flags["speculative_config"]
    else:
        return
    notes.append(
        f"Ignoring the {method} drafts, which tokenbus cannot run. That changes only the speed. "
        "The checkpoint's own MTP head is used, if it has one."
    )


def _reconcile_drafts(flags: Flags, problems: list[str]) -> None:
    names = ("algorithm", *_DRAFT_FLAGS)
    algorithm, model, revision, steps, verified = (flags.pop(name, None) for name in names)
    if algorithm is None:
        return
    methods = {"EAGLE": "mtp", "NEXTN": "mtp", "STANDALONE": "draft_model", "NGRAM": "ngram"}
    method = methods.get(algorithm.upper())
    count = steps if method != "ngram" else verified
    if method is None or (method == "draft_model") != (model is not None):
        problems.append(
            f"--speculative-algorithm {algorithm} {'with' if model else 'without'} a draft model is not "
            "supported. Give NEXTN or NGRAM without --speculative-draft-model-path, or STANDALONE with a "
            "small model of the same vocabulary, or leave out the --speculative flags."
        )
    elif count is not None and not re.fullmatch(r"[1-9][0-9]{0,3}", count):
        problems.append(f"The number of speculative steps or tokens must be 1 or more, not {count!r}.")
    elif "speculative_config" in flags:
        problems.append("Give only one of --speculative-algorithm and --speculative-config.")
    else:
        # The tokens that SGLang verifies include the one that was sampled.
        drafts = count and min(max(int(count) - (method == "ngram"), 1), MAX_DRAFTS)
        config = {"method": method, "model": model, "revision": revision, "num_speculative_tokens": drafts}
        flags["speculative_config"] = json.dumps({key: value for key, value in config.items() if value})


def _given(flags: Flags, field: str, default: str) -> str:
    return str(flags.get(field) or os.environ.get(variable_of(field)) or default)
