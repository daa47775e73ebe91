"""Which weights an executor is to load: those of --model, or of the update that is in force."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.identity import RUNNING, TENSORS, WEIGHTS, obstacle_for
from tokenbus.infra.bus.state import read_update, replace_update
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.orders import OrderConfirmation
from tokenbus.schemas.weights import CheckedWeights, WeightUpdate
from tokenbus.stages.executor.updates.comparison import Layout, check_same_model, layout_of
from tokenbus.stages.executor.updates.copies import CheckpointError, Copies, as_model
from tokenbus.stages.model.fingerprint import describe_weights

logger = logging.getLogger(__name__)

REFUSAL_TIMEOUT = 5.0


@dataclass(frozen=True)
class ServedWeights:
    """What an executor has loaded. A standby is given the executor's."""

    base: Path
    """The folder of --model."""
    folder: Path
    launch: str
    digests: dict[str, str]
    update: WeightUpdate | None
    layout: Layout
    """Empty if the executor takes no updates."""

    @classmethod
    def describe(
        cls, settings: Settings, base: Path, folder: Path, launch: str, update: WeightUpdate | None
    ) -> "ServedWeights":
        digests = describe_weights(settings, folder)
        try:
            layout = layout_of(folder) if settings.allowed_model_dirs else {}
        except CheckpointError as error:
            raise StartupError(f"Cannot load {folder}: {error}.") from None
        return cls(base, folder, launch, digests, update, layout)

    @property
    def key(self) -> str:
        return self.update.key if self.update else ""

    @property
    def digest(self) -> str:
        return f"{self.digests[TENSORS]} {self.digests[WEIGHTS]}"

    def check(self, settings: Settings, key: str, path: str, keep: Collection[str]) -> CheckedWeights:
        """Copy a checkpoint, and delete the copies that are no longer needed. Raises CheckpointError."""
        copies = Copies(settings)
        copies.allowed.resolve(Path(path))  # Another executor may have made the copy.
        copies.keep_only({key, self.key, *keep})
        with copies.copy(key, path) as copy:
            check_same_model(copy, self.base, self.layout, settings.hf_overrides, settings.dtype)
            digests = describe_weights(settings, as_model(copy, self.base))
        return CheckedWeights(digests=digests, launch=self.launch)


def launch_of(settings: Settings, configuration: str) -> str:
    """An operator who changes one of these wants the weights of --model again."""
    flags = settings.model, settings.revision, settings.weight_version, settings.quantization
    described = json.dumps([*flags, bool(settings.allowed_model_dirs), configuration])
    return hashlib.sha256(described.encode()).hexdigest()[:12]


async def update_for(settings: Settings, launch: str) -> WeightUpdate | None:
    """The update that an executor must start with. One that is launched in a new way, and alone, ends it."""
    async with aclosing(await Bus.connect(settings, "joining")) as bus:
        return await _settle_update(bus, settings, launch)


async def _settle_update(bus: Bus, settings: Settings, launch: str) -> WeightUpdate | None:
    while True:
        update, revision = await bus.link.retry(partial(read_update, bus))
        if update is None or launch in update.launches:
            return update
        wanted = None
        if obstacle := await obstacle_for(bus, "executor"):
            if obstacle != RUNNING or not settings.allowed_model_dirs:
                if (await bus.link.retry(partial(read_update, bus)))[1] != revision:
                    continue
                raise StartupError(
                    f"On this broker, {obstacle} of {bus.streams.model} have the updated weights "
                    f"{update.weight_version}. Give the same --model and --weight-version, "
                    "and --allowed-model-dirs."
                )
            # Paths may differ between machines.
            wanted = replace(update, launches=[*update.launches, launch])
        if await bus.link.retry(partial(replace_update, bus, wanted, revision)) and wanted is None:
            logger.warning(
                "The flags have changed, so --model replaces the weights %s.", update.weight_version
            )
            Copies(settings).keep_only(())


def folder_of(update: WeightUpdate, settings: Settings, base: Path, progress: Callable[[str], None]) -> Path:
    """A model's folder with the very weights that were checked. Raises StartupError."""
    progress(f"reading the weights {update.weight_version}")
    try:
        with Copies(settings).copy(update.key, update.path) as copy:
            digests = describe_weights(settings, folder := as_model(copy, base))
            if digests[TENSORS] != update.digests[TENSORS]:
                raise CheckpointError("its tensors have changed since the update")
    except CheckpointError as error:
        raise StartupError(
            f"Cannot load the weights {update.weight_version} from {update.path}: {error}. Put them back, "
            "or start all executors with another --weight-version to serve --model."
        ) from None
    if digests != update.digests:
        raise StartupError(f"The weights {update.weight_version} are served with another --quantization.")
    return folder


@contextmanager
def refusing_on_failure(settings: Settings, key: str) -> Iterator[None]:
    """If the block cannot load the update with this key, tell the gateway that may be waiting for it."""

    async def refuse(problem: str) -> None:
        async with asyncio.timeout(REFUSAL_TIMEOUT), aclosing(await Bus.connect(settings, "joining")) as bus:
            await bus.send(OrderConfirmation(rid=key, executor="executor", obeyed=False, detail=problem))

    try:
        yield
    except Exception as error:
        if key:
            with suppress(Exception):
                asyncio.run(refuse(str(error) if isinstance(error, StartupError) else f"{error!r:.300}"))
        raise
