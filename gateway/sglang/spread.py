"""Each prompt's value of a field. A list has one for each, and anything else is for all."""

from typing import NamedTuple, TypeVar

from tokenbus.gateway.errors import invalid
from tokenbus.gateway.inbound import normalize

T = TypeVar("T")


class Spread(NamedTuple):
    size: int

    def __call__(self, name: str, value: T | list[T]) -> list[T]:
        return self.listed(name, value) if isinstance(value, list) else [value] * self.size

    def listed(self, name: str, value: list[T]) -> list[T]:
        if len(value) != self.size:
            prompts = f"are {self.size} prompts" if self.size > 1 else "is 1 prompt"
            raise invalid(name, f"it is a list of length {len(value)}, and there {prompts}")
        return value

    def hashed(self, name: str, value: str | list[str | None] | None) -> list[str | None]:
        return self(
            name, [*map(normalize.hashed, value)] if isinstance(value, list) else normalize.hashed(value)
        )
