"""Parses and writes safetensors headers. A file is a length, a JSON header, and the tensors end to end."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache

from milepost.tensorfiles.base import Extent, NotUnderstood, NotWhole, Window, is_shape, is_size
from milepost.tensorfiles.bounded_json import count_values

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_STEPS_PER_VALUE = 5
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}

_WRITTEN = {name: code for code, name in _DTYPES.items()} | {"bool": "BOOL"}


@lru_cache(maxsize=256)
def element_bytes(dtype: str) -> int | None:
    """The size of one element of a torch dtype, or None if safetensors has no such type."""
    bits = re.search(r"\d+", _WRITTEN.get(dtype, ""))
    return int(bits[0]) // 8 if bits else {"bool": 1}.get(dtype)


def header_for(tensors: Iterable[tuple[str, str, tuple[int, ...], int]], **metadata: str) -> bytes:
    """The header for tensors (name, dtype, shape, bytes) that will follow it in this order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name, dtype, shape, size in tensors:
        header[name] = {"dtype": _WRITTEN[dtype], "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    return framed(header)


def framed(header: dict[str, object]) -> bytes:
    """A header as a file holds it: its length, and then its JSON, padded to eight bytes."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def looks_like(head: bytes) -> bool:
    return head[8:10] in (b'{"', b"{}") and int.from_bytes(head[:8], "little") <= _MAX_HEADER_BYTES


def metadata_of(window: Window) -> dict[str, str]:
    """The free text in the header of a file that `parse` has accepted."""
    text = window.read_at(8, min(int.from_bytes(window.read_at(0, 8), "little"), _MAX_HEADER_BYTES))
    window.budget.spend(_STEPS_PER_VALUE * count_values(text))
    try:
        return {key: value for key, value in (json.loads(text).get("__metadata__") or {}).items() if type(value) is str}
    except (ValueError, RecursionError, AttributeError) as error:
        raise NotUnderstood from error


def parse(window: Window) -> list[Extent]:
    header_bytes = int.from_bytes(window.read_at(0, 8), "little")
    data_start = 8 + header_bytes
    if not 2 <= header_bytes <= _MAX_HEADER_BYTES or data_start > window.size:
        raise NotWhole("its header is missing or cut short")
    text = window.read_at(8, header_bytes)
    window.budget.spend(_STEPS_PER_VALUE * count_values(text))
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        extents = []
        for name, tensor in header.items():
            (begin, end), shape = tensor["data_offsets"], tensor["shape"]
            if not (is_size(begin) and is_size(end) and begin <= end and is_shape(shape)):
                raise NotUnderstood
            dtype = _DTYPES.get(tensor["dtype"], tensor["dtype"].lower())
            extents.append(Extent(window.start + data_start + begin, end - begin, dtype, name, tuple(shape)))
    except (ValueError, RecursionError) as error:
        raise NotWhole("its header is not valid JSON") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise NotUnderstood from error
    missing = max((extent.offset + extent.length for extent in extents), default=0) - window.start - window.size
    if missing > 0:
        raise NotWhole(f"its last {missing} bytes are missing")
    return extents
