"""The processes that open a dataset together."""

from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Team(Protocol):
    """The engine's World is one."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]: ...

    def from_leader(self, produce: Callable[[], T]) -> T: ...


class Solo:
    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        return [value]

    def from_leader(self, produce: Callable[[], T]) -> T:
        return produce()
