"""The options that shape a reply of /generate and not its tokens. A request's record keeps them."""

from msgspec import Struct

from tokenbus.gateway.inbound.labels import Label, labels_of, sample_names
from tokenbus.gateway.sglang.vectors import HiddenStates
from tokenbus.schemas.params import LogprobParams


class PromptView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    interval: int = 1
    """The fewest tokens in an event, but for the last."""
    logprobs: LogprobParams | None = None
    hidden_states: HiddenStates = False


class View(Struct, frozen=True, kw_only=True, omit_defaults=True):
    prompts: list[PromptView]
    array: bool = False
    names: str | list[str] | None = None
    """The caller's `rid`."""
    token_texts: bool = False
    prompt_ids: bool = False
    incremental: bool = False

    def sample_names(self, response_id: str, n: int) -> list[str]:
        """Each sample's `meta_info.id`."""
        return sample_names(self.names or response_id, len(self.prompts), n, batch=self.array)

    def labels(self, n: int) -> list[Label]:
        return labels_of(self.names, len(self.prompts), n, batch=self.array)
