"""`session_params`, and the part of an earlier turn that they select."""

from typing import Annotated

from msgspec import Meta, Struct

from tokenbus.gateway.errors import invalid
from tokenbus.gateway.limits import MAX_NAME_LENGTH
from tokenbus.schemas.conversations import TurnRecord
from tokenbus.schemas.params import INT32_MAX

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]


class SessionParams(Struct, frozen=True):
    id: Name | None = None
    rid: Name | None = None
    """The turn to go on from. Without one, the prompt stands alone."""
    offset: Annotated[int, Meta(ge=-INT32_MAX, le=INT32_MAX)] | None = None
    replace: bool | None = None
    drop_previous_output: bool | None = None

    def __bool__(self) -> bool:
        """Whether they ask for anything."""
        return any((self.id, self.rid, self.offset, self.replace, self.drop_previous_output))

    def history(self, turn: TurnRecord, capacity: int) -> list[int]:
        ids = turn.input_ids if self.drop_previous_output else turn.input_ids + turn.output_ids
        ids = ids[: self.offset or None]  # As in SGLang, 0 keeps all.
        if 0 < capacity < len(ids):
            problem = f"that turn has {len(ids)} tokens, and `capacity_of_str_len` is {capacity}"
            raise invalid("session_params.rid", problem)
        return ids
