"""Every setting of a server. A field is the flag of that name, and the variable TOKENBUS_<NAME>.

The string in a field's annotation is its help text. The command line parses each value once, into the field's
type, and `serve` hands its workers the result as one value.
"""

import base64
import json
import os
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenbus.schemas.params import LogprobsMode
from tokenbus.schemas.weights import DEFAULT_VERSION, MAX_VERSION_LENGTH

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_PIXELS = 160 * 10**6
"""The highest --max-image-pixels. Pillow itself refuses an image that is a little larger."""
ANY = "*"
"""In --allowed-origins and --allowed-hosts."""
DEFAULT_MAX_IMAGES = 32
EFFORT_BUDGETS = {"minimal": 128, "low": 1024, "medium": 4096, "high": 16384, "xhigh": -1, "max": -1}
MAX_PARTITIONS = 64
MIN_RETENTION_BYTES = 256 * 2**20
SETTINGS_VARIABLE = "TOKENBUS_INTERNAL_SETTINGS"

Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
MarkerFamily = Literal[
    "auto", "deepseek_r1", "deepseek_v3", "gemma4", "glm45", "glm47", "mistral", "openai_gptoss", "qwen3"
]


class SpeculativeConfig(msgspec.Struct, frozen=True, kw_only=True):
    method: Literal["mtp", "draft_model", "ngram", "none"]
    num_speculative_tokens: Positive = 3
    """The most that are guessed for a sequence in a step."""
    model: Text | None = None
    revision: Text | None = None


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    # The model
    model: Annotated[Text, "A Hugging Face hub name or a folder."] = DEMO_MODEL
    revision: Annotated[Text | None, "The hub branch, tag or commit."] = None
    served_model_name: Annotated[Text | None, "The name that clients use. Default: --model."] = None
    max_model_len: Annotated[
        Positive | None,
        "The most tokens of prompt plus output, such as 32K, or auto for what fits. Default: the model's.",
    ] = None
    hf_overrides: Annotated[dict[str, Any], "JSON whose keys replace those of the model's config.json."] = {}
    generation_config: Annotated[
        Text, "Whose sampling defaults apply: auto for the model's, vllm for neutral ones, or a folder."
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any], "JSON with other sampling defaults, or max_new_tokens for every request."
    ] = {}
    default_chat_template_kwargs: Annotated[
        dict[str, Any], "JSON with the chat template's variables, where a request does not set them."
    ] = {}
    logprobs_mode: Annotated[
        LogprobsMode, "Report the model's own values, or the processed ones that tokens are drawn from."
    ] = "raw_logprobs"
    chat_template: Annotated[Text | None, "A Jinja chat template, or a file with one."] = None
    tool_call_parser: Annotated[
        Text | None, "The format of tool calls: ours, vLLM's or SGLang's name. Default: detected."
    ] = None
    runner: Annotated[
        Literal["auto", "generate", "pooling"], "Whether the model generates text or gives vectors."
    ] = "auto"
    convert: Annotated[Literal["auto", "embed"], "embed serves any model for its embeddings."] = "auto"
    model_impl: Annotated[
        Literal["auto", "tokenbus", "vllm", "transformers"],
        "Whose definition of the model runs. auto prefers ours, and vllm means ours.",
    ] = "auto"
    trust_remote_code: Annotated[bool, "Let executors run the model code in the model's repository."] = False

    # Thinking
    reasoning_parser: Annotated[
        MarkerFamily, "vLLM's or SGLang's name for the markers, if the chat template mentions none."
    ] = "auto"
    reasoning_start: Annotated[str | None, "The text that opens thinking. Default: detected."] = None
    reasoning_end: Annotated[str | None, "The text that ends thinking. Default: detected."] = None
    reasoning_force: Annotated[
        str | None,
        "The text forced at the budget, with the end marker. Default: a closing sentence.",
    ] = None
    tool_call_start: Annotated[
        str | None, "The text that opens a tool call inside thinking. Default: detected."
    ] = None
    thinking_token_budget: Annotated[
        int, Meta(ge=-1), "The thinking budget of a request that gives none. -1 is unlimited."
    ] = -1
    min_answer_tokens: Annotated[
        Count | None, "Close thinking in time to leave this many of max_tokens. Default: by request."
    ] = None
    reasoning_effort_budgets: Annotated[
        dict[str, int], "The budget that each reasoning_effort stands for."
    ] = msgspec.field(default_factory=EFFORT_BUDGETS.copy)

    # The executor. None takes a default that suits the device.
    device: Annotated[Text, "auto, cpu, cuda or cuda:N."] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32", "float64"], "The type of weights and activations."
    ] = "auto"
    load_format: Annotated[Literal["auto", "dummy"], "dummy draws random weights and downloads none."] = (
        "auto"
    )
    quantization: Annotated[
        Literal["auto", "fp8"], "fp8 rounds weights to 8 bits as they load. auto follows the checkpoint."
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"],
        "fp8 keeps keys and values in 8 bits, at a cost in accuracy. auto follows --dtype.",
    ] = "auto"
    max_num_seqs: Annotated[Positive | None, "The most samples that run at once. Default: by device."] = None
    max_num_batched_tokens: Annotated[Positive | None, "The most tokens in a step. Default: by device."] = (
        None
    )
    batch_tokens_per_step: Annotated[
        Positive | None, "The most of those that /v1/batches may take. Default: a 32nd."
    ] = None
    block_size: Annotated[Positive | None, "Tokens in a block of the KV cache. Default: by device."] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), "The share of GPU memory for weights, activations and KV cache."
    ] = 0.92
    num_gpu_blocks_override: Annotated[
        Positive | None, "The number of blocks in the KV cache, on any device. Default: by memory."
    ] = None
    enable_prefix_caching: Annotated[bool, "Reuse the KV cache of prompts that begin alike."] = True
    enforce_eager: Annotated[bool, "Do without CUDA graphs."] = False
    speculative_config: Annotated[
        SpeculativeConfig | None,
        "JSON with method (mtp, draft_model, ngram or none), model and num_speculative_tokens. "
        "Default: the checkpoint's MTP head, if it has one.",
    ] = None
    speculative_ngram: Annotated[Count, "Draft up to this many tokens a step from n-grams."] = 0

    # Several GPUs
    tensor_parallel_size: Annotated[
        int, Meta(ge=1, le=256), "Split the model among this many GPUs, or CPU processes."
    ] = 1
    data_parallel_size: Annotated[int, Meta(ge=1, le=999), "The same as --replicas executor=N."] = 1
    nnodes: Annotated[Positive, "The number of machines that --tensor-parallel-size spans."] = 1
    node_rank: Annotated[Count, "Which of them this is. All but node 0 only compute."] = 0
    master_addr: Annotated[Text, "Node 0's address. Whoever can reach the nodes is trusted."] = "127.0.0.1"
    master_port: Annotated[int, Meta(ge=1, le=65535), "The port on which node 0 waits for the others."] = (
        29501
    )

    # Prefill and decode apart
    disaggregation_mode: Annotated[
        Literal["null", "prefill", "decode"], "The pool that an executor is in. With null it does both jobs."
    ] = "null"
    disaggregation_min_tokens: Annotated[
        Positive | None, "Decode executors prefill prompts with fewer uncached tokens. Default: four blocks."
    ] = None
    transfer_host: Annotated[Text, "The address from which a prefill executor's caches are fetched."] = (
        "127.0.0.1"
    )
    transfer_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None,
        "Its port. Those of `serve` count up from it. Default: a free one.",
    ] = None

    # Adapters
    enable_lora: Annotated[bool, "Serve LoRA adapters beside the model."] = False
    lora_modules: Annotated[dict[str, str], "The adapters to load at the start, each as NAME=PATH."] = {}
    max_loras: Annotated[int, Meta(ge=1, le=256), "The most adapters in one batch."] = 8
    max_lora_rank: Annotated[int, Meta(ge=1, le=512), "The highest rank of an adapter."] = 16
    allowed_lora_dirs: Annotated[
        tuple[Path, ...], "The folders, between commas, that adapters may be loaded from while serving."
    ] = ()

    # Updates of the weights
    allowed_model_dirs: Annotated[
        tuple[Path, ...], "The folders, between commas, that new weights may be loaded from while serving."
    ] = ()
    weight_version: Annotated[
        str,
        Meta(min_length=1, max_length=MAX_VERSION_LENGTH),
        "The name that replies give the weights of --model.",
    ] = DEFAULT_VERSION

    # Images
    allowed_media_domains: Annotated[
        frozenset[str], "The hosts, between commas, that images may be fetched from. Default: none."
    ] = frozenset()
    limit_mm_per_prompt: Annotated[
        dict[str, int], 'The most images in a prompt, as {"image": N} or image=N. Default: 32.'
    ] = {}
    max_image_pixels: Annotated[
        int, Meta(ge=1, le=MAX_PIXELS), "The most pixels of an image, as its file's header gives them."
    ] = 64 * 2**20
    mm_processor_kwargs: Annotated[
        dict[str, Any], "JSON that replaces the image processor's size or do_image_splitting."
    ] = {}

    # HTTP
    host: Annotated[Text, "The address to listen on."] = "127.0.0.1"
    port: Annotated[int, Meta(ge=1, le=65535), "The port to listen on."] = 8000
    api_key: Annotated[
        Text | None, "Require one of these bearer tokens of clients. In the variable, each has a line."
    ] = None
    admin_key: Annotated[Text | None, "The bearer token for routes that steer or inspect the server."] = None
    allow_unauthenticated: Annotated[bool, "Listen beyond loopback without --api-key."] = False
    allowed_origins: Annotated[
        frozenset[str], "The origins of web pages that may call the server, between commas or as a JSON list."
    ] = frozenset()
    allowed_hosts: Annotated[
        frozenset[str], "The public DNS names that the server answers to, such as a reverse proxy's."
    ] = frozenset()
    serve_other_models: Annotated[bool, "Route requests to every model on the broker, by name."] = True
    max_concurrent_requests: Annotated[Positive, "The most requests that one gateway keeps open."] = 4096
    max_sessions: Annotated[
        int, Meta(ge=0, le=65536), "The most sessions that a model keeps open. API keys get equal shares."
    ] = 1024
    incremental_streaming_output: Annotated[
        bool, "Events of /generate hold only what is new, and not all output so far."
    ] = False
    request_timeout: Annotated[
        float, Meta(gt=0, le=18000), "Seconds after which an unfinished request fails."
    ] = 7200.0
    resume_grace: Annotated[
        float, Meta(ge=0, le=18000), "Seconds for which a resumable request runs on without a client."
    ] = 60.0
    drain_timeout: Annotated[
        float, Meta(ge=0, le=18000), "Seconds that a gateway gives its open replies after SIGTERM."
    ] = 30.0

    # Observability
    enable_log_requests: Annotated[bool, "Write a line of JSON for each request to standard output."] = False
    request_log: Annotated[Path | None, "Append those lines to this file instead."] = None
    log_prompts: Annotated[bool, "Put prompts and error messages in the request log."] = False
    max_log_len: Annotated[
        int, Meta(ge=1, le=2**20), "The most characters or token ids of a request's prompts that are logged."
    ] = 4096
    otlp_traces_endpoint: Annotated[
        Text | None, "Send a trace of each request to this OpenTelemetry collector."
    ] = None

    # Processes
    replicas: Annotated[
        dict[str, int],
        "STAGE=N runs N processes of a stage or pool, such as executor=2 or prefill=1. It may be repeated.",
    ] = {}
    standby: Annotated[
        bool, "Keep a second process on each executor's memory, which goes on at once if that dies."
    ] = True
    probe_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None,
        "Answer /live and /ready for this process. Those of `serve` count up from it.",
    ] = None

    # The bus
    data_dir: Annotated[
        Path | None, "The embedded broker's folder. Default: ~/.local/state/tokenbus/PORT."
    ] = None
    sync_writes: Annotated[
        bool, "The embedded broker syncs each message to disk before it acknowledges it."
    ] = False
    nats_url: Annotated[Text | None, "Use this NATS server, and not an embedded one."] = None
    nats_creds: Annotated[Path | None, "A .creds file, with a NATS user's JWT and seed."] = None
    nats_ca: Annotated[Path | None, "Use TLS, and trust the certificates in this PEM file."] = None
    nats_cert: Annotated[Path | None, "A PEM client certificate for the broker."] = None
    nats_key: Annotated[Path | None, "Its key, unless that is in the same file."] = None
    output_partitions: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_PARTITIONS)] | None,
        "How many replicas of each output stage can share the work. A new broker starts with 4.",
    ] = None
    nats_replicas: Annotated[
        Annotated[int, Meta(ge=1, le=5)] | None, "Keep each stream on this many nodes of a cluster."
    ] = None
    retention_seconds: Annotated[
        Count | None,
        "How long prompts and replies are kept. 0 keeps none. Default: six hours, for new streams.",
    ] = None
    retention_bytes: Annotated[
        Annotated[int, Meta(ge=MIN_RETENTION_BYTES)] | None,
        "The most disk that the broker uses, such as 20G. Default: 15G, or what fits.",
    ] = None

    flag_texts: dict[str, str] = {}
    """Not a flag: the text that each list, mapping and path above was parsed from, if it was given."""
    fits_context: bool = False
    """Not a flag: --max-model-len is auto, and `serve` has yet to find the number."""
    inspector_key: str | None = None
    """Not a flag: the key that was made for the inspector, where there is no admin key."""

    @property
    def api_keys(self) -> list[str]:
        """`api_key` has one on each line, since a line break is all that a key cannot hold."""
        return [*dict.fromkeys(filter(None, (self.api_key or "").split("\n")))]

    @property
    def speculation(self) -> SpeculativeConfig | None:
        """None leaves it to the checkpoint."""
        if self.speculative_ngram:
            return SpeculativeConfig(method="ngram", num_speculative_tokens=self.speculative_ngram)
        if self.speculative_config is None and self.load_format == "dummy":
            return SpeculativeConfig(method="none")
        return self.speculative_config

    @property
    def ranks_per_node(self) -> int:
        return self.tensor_parallel_size // self.nnodes

    @property
    def executor_modes(self) -> list[str]:
        """The --disaggregation-mode of each executor that `serve` starts."""
        pooled = [pool for pool in ("decode", "prefill") for _ in range(self.replicas.get(pool, 0))]
        plain = self.replicas.get("executor", 0 if pooled else self.data_parallel_size)
        return [self.disaggregation_mode] * plain + pooled

    def of_executor(self, index: int) -> "Settings":
        modes, port = self.executor_modes, self.transfer_port
        own_port = port and port + modes[:index].count("prefill")
        return msgspec.structs.replace(self, disaggregation_mode=modes[index], transfer_port=own_port)

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def own_address(self) -> str:
        """The host and port at which this machine reaches the server."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    @property
    def max_images(self) -> int:
        return self.limit_mm_per_prompt.get("image", DEFAULT_MAX_IMAGES)

    def batch_tokens(self, step_tokens: int) -> int:
        """A live request that arrives waits for the step in progress, so steps of batch work are short."""
        return min(self.batch_tokens_per_step or -(-step_tokens // 32), step_tokens)

    def as_flags(self) -> dict[str, str | int | float | None]:
        """Each flag's value, with lists, mappings and paths as the text that the command line gave."""
        values = {name: getattr(self, name) for name in FLAGS}
        plain = {
            name: value if isinstance(value, str | int | float) else None for name, value in values.items()
        }
        efforts = ",".join(f"{name}={budget}" for name, budget in self.reasoning_effort_budgets.items())
        return plain | {"reasoning_effort_budgets": efforts} | self.flag_texts


FLAGS = tuple(
    name for name in Settings.__struct_fields__ if name not in ("flag_texts", "fits_context", "inspector_key")
)


def variable_of(field: str) -> str:
    return f"TOKENBUS_{field.upper()}"


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    return Path(cache, "tokenbus")


def to_environment(settings: Settings) -> dict[str, str]:
    """The one variable that gives a worker these settings, out of sight of `ps`.

    It is compressed, since Linux allows a variable 128 KiB, and an inline chat template alone may be as long.
    """
    text = json.dumps(msgspec.to_builtins(settings, enc_hook=os.fspath))
    return {SETTINGS_VARIABLE: base64.b64encode(zlib.compress(text.encode())).decode()}


def inherited_settings() -> Settings | None:
    """The settings that `serve` gave this process, or None if it was started by hand."""
    if SETTINGS_VARIABLE not in os.environ:
        return None
    fields = json.loads(zlib.decompress(base64.b64decode(os.environ[SETTINGS_VARIABLE])))
    return msgspec.convert(fields, Settings, dec_hook=lambda kind, text: kind(text))
