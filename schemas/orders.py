"""Admin orders (pause, continue, flush) from a gateway to all executors. An order's `rid` is its own id."""

from typing import Literal

from tokenbus.schemas.base import BaseReq, Message

PauseMode = Literal["abort", "retract", "in_place"]


class PauseGenerationReqInput(BaseReq, frozen=True, kw_only=True, tag="PauseGenerationReqInput"):
    """Stop stepping, and take no jobs. Unless `in_place`, running samples give up their slots and blocks."""

    mode: PauseMode
    time: float
    """When the order was given, in seconds since the epoch."""


class ContinueGenerationReqInput(BaseReq, frozen=True, kw_only=True, tag="ContinueGenerationReqInput"):
    """Ends a pause. The two share a key in the key-value bucket, so the last one stored holds."""


class FlushCacheReqInput(BaseReq, frozen=True, kw_only=True, tag="FlushCacheReqInput"):
    """Forget every cached prefix. An executor that is busy refuses."""


class CheckReqInput(BaseReq, frozen=True, kw_only=True, tag="CheckReqInput"):
    """Confirmed by the engine between two steps, once the executor holds none of `rids`."""

    rids: list[str] = []
    """Samples that have been aborted."""


Order = PauseGenerationReqInput | ContinueGenerationReqInput | FlushCacheReqInput | CheckReqInput


class OrderConfirmation(Message, frozen=True, kw_only=True, tag="OrderConfirmation"):
    rid: str
    """The id of the order."""
    executor: str
    obeyed: bool = True
    revision: int = 0
    """For a pause or continue: its position in the bucket. Earlier ones are thereby confirmed too."""
    detail: str = ""
    """For an order to read an adapter or a checkpoint: what was found, or else what is wrong with it."""


class EarlyAbort(Message, frozen=True, kw_only=True, tag="Tombstone"):
    """To all gateways: an abort has named a label that no request had yet."""

    key: str
    """The label, by `label_key`."""
    expires: float
    """In seconds since the epoch."""
    tenant: str = ""
    """Who sent the abort. It meets only the requests that this tenant may see."""
