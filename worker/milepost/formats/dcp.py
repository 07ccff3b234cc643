"""torch.distributed.checkpoint: `.metadata` says where each item lies in the `.distcp` shards.

An item is a whole torch.save zip, or a safetensors image that several tensors share.
"""

import io
import struct
from typing import NamedTuple

from milepost.formats import safetensors, torch_save
from milepost.formats.base import Extent, NotUnderstood, NotWhole, Window
from milepost.formats.pickles import CutShort, Node, walk

METADATA = ".metadata"
SHARD_SUFFIX = ".distcp"
_ZIP64_END = struct.Struct("<4s36xQQ")  # signature, then the central directory's size and offset
_ZIP_TAIL_BYTES = _ZIP64_END.size + 20 + 22


class Item(NamedTuple):
    offset: int
    length: int
    name: str | None


def parse_metadata(window: Window) -> dict[str, list[Item]]:
    """The items of each shard, by the shard's relative path."""
    try:
        root = walk(io.BytesIO(window.read())).root
    except CutShort as error:
        raise NotWhole("it is cut short") from error
    storage = root.attributes().get("storage_data") if isinstance(root, Node) else None
    if not isinstance(storage, Node):
        raise NotUnderstood
    shards: dict[str, list[Item]] = {}
    for index, place in storage.pairs:
        if not (isinstance(index, Node) and isinstance(place, Node)):
            raise NotUnderstood
        match index.attributes(), place.attributes():
            case {"fqn": str(name)}, {"relative_path": str(path), "offset": int(offset), "length": int(length)}:
                shards.setdefault(path, []).append(Item(offset, length, name))
            case _:
                raise NotUnderstood
    return shards


def parse_shard(window: Window, items: list[Item] | None) -> list[Extent]:
    """`items` come from `.metadata`. Without it, the shard's zips are found from its end."""
    extents: list[Extent] = []
    for item in {item.offset: item for item in items or _find_zips(window)}.values():
        if not 0 <= item.offset <= window.size - item.length:
            raise NotWhole("it is shorter than .metadata says")
        head = window.read_at(item.offset, 16)
        if head.startswith(torch_save.ZIP_MAGIC):
            try:
                found = torch_save.parse_zip(window.within(item.offset, item.length))
            except NotUnderstood:
                continue
            extents += [extent._replace(name=item.name) for extent in found]
        elif safetensors.looks_like(head):
            extents += safetensors.parse(window.within(item.offset, window.size))
    return extents


def _find_zips(window: Window) -> list[Item]:
    items, end = [], window.size
    while end >= _ZIP_TAIL_BYTES:
        tail = end - _ZIP_TAIL_BYTES
        record = window.read_at(tail, _ZIP64_END.size).ljust(_ZIP64_END.size)
        signature, directory_size, directory_offset = _ZIP64_END.unpack(record)
        start = tail - directory_size - directory_offset
        if signature != b"PK\x06\x06" or start < 0:
            break
        items.append(Item(start, end - start, None))
        end = start
    return items
