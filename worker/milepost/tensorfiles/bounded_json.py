"""Limits on untrusted JSON. Parsed JSON can take thirty times its size in memory, so it is measured first."""

from typing import Any

MAX_BYTES, MAX_VALUES = 128 << 20, 8_000_000


def is_within_limits(text: bytes) -> bool:
    return len(text) <= MAX_BYTES and count_values(text) <= MAX_VALUES


def count_values(text: bytes) -> int:
    """An upper bound on the number of values in the text: commas and brackets inside strings count too."""
    return 1 + text.count(b",") + text.count(b"[") + text.count(b"{")


def is_deeper(value: Any, depth: int) -> bool:
    """Whether lists and objects are nested more than this many levels."""
    level = [value]
    for _ in range(depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
