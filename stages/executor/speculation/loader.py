"""Chooses a kind of drafts from the settings and the checkpoint, and loads it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings, SpeculativeConfig
from tokenbus.schemas.model import ModelCard
from tokenbus.stages.executor.kv_cache.specs import CacheSpec, StateSpec
from tokenbus.stages.executor.models.decoder import Decoder
from tokenbus.stages.executor.models.model import HfDefinition, Model
from tokenbus.stages.executor.models.mtp import MtpHead
from tokenbus.stages.executor.models.registry import define_decoder
from tokenbus.stages.executor.quantized.source import QuantizedWeights
from tokenbus.stages.executor.scheduler.drafts import DraftPolicy
from tokenbus.stages.executor.scheduler.plan import Limits
from tokenbus.stages.executor.sharing.sharing import Sharing
from tokenbus.stages.executor.speculation.costs import PassTime
from tokenbus.stages.executor.speculation.drafter import Drafter
from tokenbus.stages.executor.speculation.networks import HeadDrafter, ModelDrafter
from tokenbus.stages.executor.speculation.ngram import NgramDrafter
from tokenbus.stages.executor.weights import open_weights
from tokenbus.stages.executor.worker import memory
from tokenbus.stages.model.checkpoint import fetch, fetch_weights
from tokenbus.stages.model.vocab import Vocab

LONGEST_PHRASE = 64
"""The most tokens of a forced phrase that one step takes."""
MTP_HEAD = "MTP head"
"""Its name as a shared part."""

Drafting = tuple[Drafter, DraftPolicy]


def with_drafts(limits: Limits, policy: DraftPolicy | None, card: ModelCard) -> Limits:
    if policy is None:
        return limits
    phrase = min(len(card.markers.force), LONGEST_PHRASE) if card.markers else 0
    return replace(limits, drafts=policy.most, phrase=phrase)


def check_drafts(
    settings: Settings, card: ModelCard, folder: Path, model: Decoder | HfDefinition
) -> Decoder | None:
    """Refuse drafts that do not fit the model, before any weights are downloaded. Returns any draft model."""
    if (asked := settings.speculation) is None:
        return None
    if asked.method == "mtp" and not (isinstance(model, Decoder) and model.mtp_head):
        raise _unfit(f"tokenbus defines no MTP head for {settings.model}")
    return _define_draft_model(settings, asked, card, folder)[0] if asked.method == "draft_model" else None


def load_drafting(
    settings: Settings,
    card: ModelCard,
    folder: Path,
    definition: Decoder | HfDefinition,
    model: Model,
    progress: Callable[[str], None],
    sharing: Sharing,
) -> Drafting | None:
    """`model` is the `definition`, loaded."""
    if settings.speculation is None and model.device.type == "cpu" and model.dtype.itemsize == 2:
        return None  # A CPU rounds by the shape of a step, which in 16 bits is enough to change tokens.
    asked = settings.speculation or SpeculativeConfig(method="mtp")
    most = asked.num_speculative_tokens
    if isinstance(definition, Decoder):
        target = PassTime.of(definition, definition.layers)
    else:
        target = PassTime(model.device, len(model.cache_specs), definition.parameters)

    if asked.method == "ngram":
        return NgramDrafter(), DraftPolicy(most, lambda rows, *_: target(rows))
    if asked.method == "draft_model":
        load = partial(_load_draft_model, settings, asked, card, folder, model, progress)
        draft = sharing.part("draft model", load)
        own = PassTime.of(draft, draft.layers)
        policy = DraftPolicy(most, lambda rows, passes, each: target(rows) + own(rows) + passes * own(each))
        return ModelDrafter(draft), policy
    if (
        asked.method == "mtp"
        and isinstance(model, Decoder)
        and (head := sharing.part(MTP_HEAD, partial(_load_head, settings, folder, model)))
    ):
        own = PassTime.of(model, [head.layer])
        return HeadDrafter(head), DraftPolicy(
            most, lambda rows, passes, each: target(rows) + passes * own(each)
        )
    if asked.method == "mtp" and settings.speculation:
        raise _unfit(f"The checkpoint of {settings.model} has no MTP head")
    return None


def _load_head(settings: Settings, folder: Path, model: Decoder) -> MtpHead | None:
    """The weights say whether there is one: fine-tuning drops the head, and leaves the config as it was."""
    if (head := model.mtp_head) is None:
        return None
    source = open_weights(settings, folder, model.device, model.dtype, model.stored_dtype)
    weights = QuantizedWeights(source, model.storage.quantization)
    if settings.load_format != "dummy" and not head.is_in(weights):
        return None
    head.load(model, weights)
    return head


def _define_draft_model(
    settings: Settings, asked: SpeculativeConfig, card: ModelCard, folder: Path
) -> tuple[Decoder, Settings, Path]:
    """Also returns the settings that name it, and its folder."""
    own = msgspec.structs.replace(settings, model=asked.model, revision=asked.revision, hf_overrides={})
    with _about_the_draft_model():
        own_folder = fetch(own, weights=False)
        draft = define_decoder(own_folder, card.max_model_len)
        pieces = [[*filter(None, Vocab.load(one).pieces)] for one in (folder, own_folder)]
    if pieces[0] != pieces[1]:
        raise _unfit(f"The draft model {own.model} has another vocabulary than {settings.model}")
    if not all(isinstance(spec, CacheSpec) and not spec.is_latent for spec in draft.cache_specs):
        raise _unfit(f"The draft model {own.model} has layers that are not plain attention")
    return draft, own, own_folder


def _load_draft_model(
    settings: Settings,
    asked: SpeculativeConfig,
    card: ModelCard,
    folder: Path,
    model: Model,
    progress: Callable[[str], None],
) -> Decoder:
    draft, own, own_folder = _define_draft_model(settings, asked, card, folder)
    if all(spec.window for spec in model.cache_specs if not isinstance(spec, StateSpec)):
        raise _unfit(f"A draft model needs the blocks that the sliding windows of {settings.model} free")
    if model.device.type == "cuda" and not draft.suits_gpu:
        raise _unfit(f"The draft model {own.model} has widths that are not multiples of 8")
    with _about_the_draft_model():
        memory.check_weights_fit(memory.weight_bytes(draft, model.dtype, model.device), model.device, own)
        fetch_weights(own, own_folder, progress)
        progress("loading the draft model")
        weights = open_weights(own, own_folder, model.device, model.dtype, draft.stored_dtype)
        draft.load(weights, card.max_model_len, lambda _: None)
    return draft


@contextmanager
def _about_the_draft_model() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        problem = str(error).replace("--model", "--speculative-config.model")
        raise StartupError(f"Cannot use the draft model. {problem}") from None


def _unfit(problem: str) -> StartupError:
    return StartupError(
        f"{problem}. Change --speculative-config or --speculative-algorithm, or leave it out."
    )
