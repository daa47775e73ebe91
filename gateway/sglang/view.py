"""The options that shape a reply of /generate and not its tokens. A request's record keeps them."""

from msgspec import Struct

from tokenbus.gateway.labels import Label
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
        if isinstance(self.names, list):
            return [f"{name}_{choice}" if n > 1 else name for name in self.names for choice in range(n)]
        name = self.names or response_id
        return [f"{name}_{index}" for index in range(len(self.prompts) * n)] if self.array else [name]

    def labels(self, n: int) -> list[Label]:
        """The caller's names for the request and its parts."""
        if self.names is None:
            return []
        if isinstance(self.names, list):
            given = [Label(name, prompt) for prompt, name in enumerate(self.names)]
        else:
            given = [Label(self.names)]
        names = enumerate(self.sample_names("", n))
        taken = {label.text for label in given}
        return [*given, *(Label(name, *divmod(index, n)) for index, name in names if name not in taken)]
