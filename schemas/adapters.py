"""LoRA adapters: how a request names one, and the set that a model has loaded."""

from tokenbus.schemas.base import BaseReq, Message, Record

MAX_ADAPTERS = 256
MAX_NAME_LENGTH = 200


class Adapter(Record, frozen=True, kw_only=True):
    name: str
    path: str
    """The adapter's folder, on the executors' machines."""
    digest: str
    """A hash of the adapter's files. It identifies the adapter, since names and paths can be used again."""


class AdapterSet(Message, frozen=True, kw_only=True, tag="AdapterSet"):
    """The adapters that a model has loaded, as stored in the key-value bucket."""

    adapters: list[Adapter] = []
    named: list[Adapter] = []
    """--lora-modules, as last applied. An executor that restarts with the same flag leaves the set alone."""

    def get(self, name: object) -> Adapter | None:
        return next((one for one in self.adapters if one.name == name), None)

    def changed(self, remove: str, *add: Adapter) -> "AdapterSet":
        kept = [one for one in self.adapters if one.name != remove]
        return AdapterSet(adapters=[*kept, *add], named=self.named)


class ReadAdapterReqInput(BaseReq, frozen=True, kw_only=True, tag="ReadAdapterReqInput"):
    """To all executors: read and check this folder. Each confirms with the digest, or with a failure."""

    path: str


class SyncAdaptersReqInput(BaseReq, frozen=True, kw_only=True, tag="SyncAdaptersReqInput"):
    """To all executors: the set has changed. Each confirms once it holds what the bucket says."""


AdapterOrder = ReadAdapterReqInput | SyncAdaptersReqInput


def is_adapter_name(name: str) -> bool:
    """No colon is allowed, since a request names an adapter as `model:adapter`."""
    return 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and ":" not in name
