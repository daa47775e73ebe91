"""Updates of a model's weights: the order to read a checkpoint, and the update that is in force."""

from tokenbus.schemas.base import BaseReq, Message, Record

DEFAULT_VERSION = "default"
MAX_VERSION_LENGTH = 200


class ReadWeightsReqInput(BaseReq, frozen=True, kw_only=True, tag="ReadWeightsReqInput"):
    """To all executors: copy and check this checkpoint. Each confirms with `CheckedWeights`, or refuses.

    An executor that later fails to load the checkpoint refuses this order then.
    """

    path: str


class CheckedWeights(Record, frozen=True, kw_only=True):
    """As JSON, in a confirmation's `detail`."""

    digests: dict[str, str]
    """The aspects of a worker's identity that describe its weights."""
    launch: str
    """A hash of the flags that chose the executor's first weights."""


class WeightUpdate(Record, frozen=True, kw_only=True):
    key: str
    """The id of the order that read the checkpoint. It names the executors' copies."""
    weight_version: str
    path: str
    digests: dict[str, str]
    launches: list[str]
    """The update holds for executors that are started in one of these ways."""


class WeightsInForce(Message, frozen=True, kw_only=True, tag="WeightsInForce"):
    """As stored in the key-value bucket. An executor with other weights restarts."""

    update: WeightUpdate | None = None
    """None stands for the weights of --model."""
