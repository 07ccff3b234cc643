"""The contract that every store keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from milepost.errors import Corrupt, Unavailable
from milepost.stores.throttle import Throttle

Fill = Callable[[memoryview], None]
MAX_SMALL_BYTES = 257 << 20  # the largest index, had it not compressed at all


class Append(Protocol):
    def __call__(self, *pieces: memoryview) -> None: ...


class Unreadable(Unavailable):
    """A read failed. While copying between stores, this shows that the fault is in the origin and not the target."""


@contextmanager
def as_unreadable() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise Unreadable(str(error)) from None


@contextmanager
def as_target() -> Iterator[None]:
    """For the reads that are a part of writing. Their failures must not be taken for those of a copy's origin."""
    try:
        yield
    except (Corrupt, Unreadable) as error:
        raise Unavailable(str(error)) from None


def check_small(size: int, what: str) -> None:
    """Before `get` takes it into memory."""
    if size > MAX_SMALL_BYTES:
        raise Corrupt(f"{what} is not valid: it is larger than any record or index")


class StoredObject(NamedTuple):
    key: str
    size: int
    modified: float
    """By the store's clock."""


class Store(ABC):
    """Keys are relative paths with '/'. Methods are thread-safe.

    NotFound means that the store answered and lacks the key; every other failure is Unavailable.
    """

    url: str
    throttle = Throttle()
    """Limits `writing` and `reading`."""
    waits_out_silence = False
    """Whether a server that answers nothing gets minutes and not seconds. For a caller that cannot try again later."""

    @abstractmethod
    def prepare(self) -> None:
        """Make room for a new store. No other method does, so a store that vanishes is not silently begun again."""

    def check_can_create(self) -> None:  # noqa: B027  A directory finds out in `create`, where it cannot go wrong.
        """Raise Unavailable if `create` would replace an object, before something comes to depend on it."""

    def free_bytes(self) -> int | None:
        """The room that is left, if the store can tell."""
        return None

    @abstractmethod
    def enclosing(self) -> Iterable["Store"]:
        """The directories or prefixes that this one lies in."""

    @abstractmethod
    def children(self, directory: str = "") -> Iterable[str]:
        """The names of the directories or prefixes directly in this one, or in one of its own."""

    @abstractmethod
    def get(self, key: str) -> bytes: ...

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write or replace a small object, atomically and durably."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """As `put`, but only if the key is absent. Of several callers, exactly one gets True."""

    @abstractmethod
    def writing(self, key: str) -> AbstractContextManager[Append]:
        """Stream a large object to a key that nobody else uses. It is durable once the block ends normally."""

    @abstractmethod
    def reading(self, key: str, offset: int, length: int) -> AbstractContextManager[Fill]:
        """Stream a range. Each call fills its buffer with the next bytes, or raises Corrupt if they run out."""

    @abstractmethod
    def list(self, directory: str) -> list[StoredObject]:
        """Everything below a directory, sorted by key."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Durably remove objects. One that is already gone is a success."""
