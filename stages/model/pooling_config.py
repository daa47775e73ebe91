"""Whether a model pools, and how: read from its config and its sentence-transformers files.

Every stage reads the same PoolingConfig, without importing transformers. What would change a model's
vectors and is not understood is refused by name, never skipped.
"""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import msgspec

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.base import Record
from tokenbus.schemas.model import Task
from tokenbus.stages.model.files import architecture_of, unreadable

T = TypeVar("T")

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

MODULES = ("Transformer", "Pooling", "Dense", "LayerNorm", "Dropout", "Normalize")
ACTIVATIONS = ("Identity", "Sigmoid", "Softmax", "Tanh", "ReLU", "GELU", "SiLU")
POOLING_ENDINGS = ("ForSequenceClassification", "ForMaskedLM", "ForPreTraining", "Model")
WIDTH_KEYS = ("hidden_size", "dim", "d_model", "n_embd")
LATE_STARTERS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")
"""These model types number positions from 2, so two of `max_position_embeddings` hold no token."""
UNSET_LENGTH = 10**9
"""transformers writes a huge `model_max_length` for none."""
OLD_MODE_KEYS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens")


class Layer(Record, frozen=True, kw_only=True):
    """A module after the pooling."""

    kind: str
    path: str = ""
    width: int
    """The width of the module's output."""
    bias: bool = True
    activation: str = "Identity"


class PoolingConfig(Record, frozen=True, kw_only=True):
    width: int
    """The width of an embedding, or the number of labels."""
    labels: tuple[str, ...] = ()
    """A classifier's labels. Empty for an embedding model."""
    activation: str = "Identity"
    """What a classifier applies to its logits."""
    modes: tuple[Mode, ...] = ()
    """The modes' results are joined. With no mode, a decoder pools its last token and an encoder the mean."""
    pooled_width: int = 0
    layers: tuple[Layer, ...] = ()
    normalize: bool = False
    dimensions: tuple[int, ...] = ()
    """The only widths that the model says it may be cut to, if it says so."""
    max_length: int | None = None
    """The length that the model was made for, which may be less than it has positions for."""
    unused_positions: int = 0
    lower_case: bool = False
    prompts: dict[str, str] = {}
    default_prompt: str | None = None
    pools_prompt: bool = True

    @property
    def tasks(self) -> tuple[Task, ...]:
        if not self.labels:
            return "embed", "score"
        return ("classify", "score") if len(self.labels) == 1 else ("classify",)


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        library, kind = self.type.partition(".")[0], self.type.rpartition(".")[2]
        if library != "sentence_transformers" or kind not in MODULES:
            raise _unsupported(f"the module {self.type}")
        return kind


def read_pooling_config(settings: Settings, folder: Path) -> PoolingConfig | None:
    """None for a model that is served to generate."""
    config = _read(folder / "config.json", dict[str, Any])
    architecture = architecture_of(config)
    if not _pools(settings, architecture, has_modules=(folder / "modules.json").is_file()):
        return None
    modules = _read(folder / "modules.json", list[_Module])
    kinds = [module.kind for module in modules]
    own = _read(folder / "config_sentence_transformers.json", dict[str, Any])
    if architecture.endswith("ForSequenceClassification") and "Pooling" not in kinds:
        if len(kinds) > 1:
            raise _unsupported(f"the module {kinds[1]} after a classifier")
        pooler = _classifier(config, own) if settings.convert != "embed" else _bare(config)
    else:
        pooler = _embedder(folder, modules, config, own) if modules else _bare(config)

    text = _read(folder / "sentence_bert_config.json", dict[str, Any])
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if text.get(key):
            raise _unsupported(f"{key} in sentence_bert_config.json")
    if "message" in (text.get("modality_config") or ()):
        raise _unsupported("a chat template for its inputs")
    length = _read(folder / "tokenizer_config.json", dict[str, Any]).get("model_max_length") or UNSET_LENGTH
    prompts, default = own.get("prompts") or {}, own.get("default_prompt_name")
    if default is not None and default not in prompts:
        raise StartupError(f"The model's default prompt, {default!r}, is not among its prompts. Repair it.")
    return msgspec.structs.replace(
        pooler,
        dimensions=tuple(config.get("matryoshka_dimensions") or ()),
        max_length=text.get("max_seq_length") or (int(length) if length < UNSET_LENGTH else None),
        unused_positions=2 * (config.get("model_type") in LATE_STARTERS),
        lower_case=bool(text.get("do_lower_case")),
        prompts={name: prompt or "" for name, prompt in prompts.items()},
        default_prompt=default,
    )


def _pools(settings: Settings, architecture: str, *, has_modules: bool) -> bool:
    asked = settings.convert == "embed"
    if settings.runner == "generate":
        if asked:
            raise StartupError("--runner generate conflicts with --convert embed.")
        return False
    headless = architecture.endswith(POOLING_ENDINGS) and not architecture.endswith("LMHeadModel")
    return asked or settings.runner == "pooling" or has_modules or headless


def _classifier(config: dict[str, Any], own: dict[str, Any]) -> PoolingConfig:
    named = config.get("id2label") or {}
    count = len(named) or config.get("num_labels", 2)
    labels = tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(count))
    declared = (
        own.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    # With several labels, a declared Identity only says that the network gives logits.
    if declared and (count == 1 or not declared.endswith("Identity")):
        activation = _activation(declared)
    elif (problem := config.get("problem_type")) == "regression":
        activation = "Identity"
    else:
        activation = "Sigmoid" if count == 1 or problem == "multi_label_classification" else "Softmax"
    return PoolingConfig(width=count, labels=labels, activation=activation)


def _bare(config: dict[str, Any]) -> PoolingConfig:
    return PoolingConfig(width=_hidden_size(config), normalize=True)


def _embedder(
    folder: Path, modules: list[_Module], config: dict[str, Any], own: dict[str, Any]
) -> PoolingConfig:
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or {"Transformer", "Pooling"} & set(kinds[2:]):
        raise _unsupported(f"the modules {', '.join(kinds)}, in that order")
    pooling = _read(folder / modules[1].path / "config.json", dict[str, Any], needed=True)
    modes = _modes(pooling)
    width, layers = _hidden_size(config) * len(modes), []
    for module in modules[2:]:
        if module.kind != "Dropout":
            layers.append(_layer(folder, module, width))
            width = layers[-1].width
    normalize = bool(layers) and layers[-1].kind == "Normalize"
    return PoolingConfig(
        width=min(width, own.get("truncate_dim") or width),
        modes=modes,
        pooled_width=_hidden_size(config) * len(modes),
        layers=tuple(layers[:-1] if normalize else layers),
        normalize=normalize,
        pools_prompt=pooling.get("include_prompt", True),
    )


def _modes(pooling: dict[str, Any]) -> tuple[Mode, ...]:
    old = zip(get_args(Mode), (*OLD_MODE_KEYS, "lasttoken"), strict=True)
    given = pooling.get("pooling_mode") or [mode for mode, key in old if pooling.get(f"pooling_mode_{key}")]
    try:
        return msgspec.convert([given] if isinstance(given, str) else given, tuple[Mode, ...]) or ("mean",)
    except msgspec.ValidationError:
        raise _unsupported(f"the pooling mode {given}") from None


def _layer(folder: Path, module: _Module, width: int) -> Layer:
    options = _read(folder / module.path / "config.json", dict[str, Any], needed=module.kind == "Dense")
    for key in ("module_input_name", "module_output_name"):
        if options.get(key) not in (None, "sentence_embedding"):
            raise _unsupported(f"a {module.kind} module with {key} {options[key]}")
    if options.get("use_residual"):
        raise _unsupported("a Dense module with use_residual")
    if module.kind != "Dense":
        return Layer(kind=module.kind, path=module.path, width=width)
    activation = _activation(options.get("activation_function", "torch.nn.Tanh"))
    width, bias = options.get("out_features", width), options.get("bias", True)
    return Layer(kind="Dense", path=module.path, width=width, bias=bias, activation=activation)


def _activation(path: str) -> str:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in ACTIVATIONS:
        raise _unsupported(f"the activation {path}")
    return name


def _hidden_size(config: dict[str, Any]) -> int:
    config = config | (config.get("text_config") or {})
    if (key := next((key for key in WIDTH_KEYS if key in config), None)) is None:
        raise StartupError("The model's config.json gives no hidden_size. Choose a text model.")
    return int(config[key])


def _read(path: Path, shape: type[T], *, needed: bool = False) -> T:
    """An absent file is empty."""
    if not path.is_file() and not needed:
        return shape()
    try:
        return msgspec.convert(json.loads(path.read_bytes()), shape)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise unreadable(path, error) from None


def _unsupported(what: str) -> StartupError:
    return StartupError(f"This model has {what}, which is not supported. Choose another model.")
