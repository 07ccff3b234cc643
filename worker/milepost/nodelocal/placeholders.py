"""Makes a loader fail, with a message that names the cause, when it reads something that its node did not fetch."""

import os
from collections.abc import Iterable, Sequence
from itertools import pairwise

from milepost.stores.files import opened, write_at
from milepost.tensorfiles.dcp import Item

PLACEHOLDER = b"\x80\x02cmilepost_did_not_fetch_this__see_source_fetch\nmissing\n."
"""A pickle that names a module which does not exist. torch.load reports that name, and no other format accepts it."""


def can_omit_items(items: Sequence[Item], size: int) -> bool:
    """Whether a DCP shard is nothing but items that each begin with a header, where a placeholder is noticed.

    In DCP's safetensors form the tensors are bare bytes after one header, so a hole there would load as zeros.
    """
    ranges = [(0, 0), *sorted((item.offset, item.offset + item.length) for item in items), (size, size)]
    return all(end == start for (_, end), (start, _) in pairwise(ranges))


def mark_omitted(path: str, items: Iterable[Item]) -> None:
    """Writes a placeholder at the start of each item, which is where DCP begins to read it."""
    with opened(path, os.O_WRONLY | os.O_NOFOLLOW) as descriptor:
        for item in items:
            if item.length:
                write_at(descriptor, memoryview(PLACEHOLDER)[: item.length], item.offset)
