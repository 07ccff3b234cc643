"""Copies and compares bytes by their address. Whoever passes an address must keep the memory's owner alive."""

import ctypes
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# Smaller copies keep the GIL, since getting it back would take longer than the copy.
_RELEASE_GIL_BYTES = 256 << 10
_memmove_with_gil = ctypes.PyDLL(None).memmove
_memmove_with_gil.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = _memmove_with_gil.argtypes


class Span(NamedTuple):
    """A range of bytes in the memory of a GPU, or of the host if `gpu` is None."""

    gpu: int | None
    address: int
    length: int


def span_of(buffer: bytearray | memoryview) -> Span:
    return Span(None, np.frombuffer(buffer, np.uint8).ctypes.data, len(buffer))


def copy_on_host(target: int, source: int, length: int) -> None:
    (ctypes.memmove if length >= _RELEASE_GIL_BYTES else _memmove_with_gil)(target, source, length)


def gather_on_host(spans: Iterable[Span]) -> memoryview:
    return memoryview(b"".join(ctypes.string_at(span.address, span.length) for span in spans))


def are_same(one: memoryview, other: memoryview) -> bool:
    """Compares with memcmp, since Python's own comparison of views goes byte by byte and holds the GIL."""
    return len(one) == len(other) and not _memcmp(span_of(one).address, span_of(other).address, len(one))
