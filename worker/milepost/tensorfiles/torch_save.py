"""Parses torch.save's zip and legacy forms. Each extent is a storage, not a tensor, since tensors can share one."""

import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from milepost.tensorfiles.base import (
    MAX_HEADER_BYTES,
    MAX_NAME_LENGTH,
    BeyondLimit,
    Budget,
    Extent,
    NotUnderstood,
    NotWhole,
    Window,
    is_shape,
)
from milepost.tensorfiles.pickles import CutShort, Global, ParsedPickle, Persistent, PickleNode, walk
from milepost.tensorfiles.zips import members_of, payload_offset, read_member

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
MAX_DEPTH = 1000
# A member's bytes begin at most this far after the start of its local header, which holds its name and padding.
LONGEST_HEADER = 8 << 10
_MAX_ARGUMENTS, _STEPS_PER_TENSOR = 16, 8
# How much to read in search of a legacy file's pickles. Each try starts again, so the sum must fit the file's budget.
_LEGACY_TRIES = (1 << 20, 16 << 20, MAX_HEADER_BYTES - (18 << 20))
_STORAGES = {
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
    "ComplexFloatStorage": ("complex64", 8),
    "ComplexDoubleStorage": ("complex128", 16),
    "UntypedStorage": ("uint8", 1),
    "QInt8Storage": ("qint8", 1),
    "QUInt8Storage": ("quint8", 1),
    "QInt32Storage": ("qint32", 4),
}

Above = list[tuple[str, Any, Iterator[tuple[Any, Any]]]]
"""The objects around a tensor, outermost first: each one's dotted path, itself, and its children not yet searched."""


class _Storage(NamedTuple):
    dtype: str
    length: int | None
    name: str | None = None
    shape: tuple[int, ...] | None = None


def is_legacy(head: bytes) -> bool:
    # Protocols 4 and 5 put a nine-byte frame header before the magic number.
    return head[:1] == b"\x80" and _LEGACY_MAGIC in (head[2:14], head[11:23])


def zip_members(window: Window) -> dict[str, zipfile.ZipInfo]:
    """A torch.save zip's members, by their names below its one top directory."""
    return {member.filename.partition("/")[2]: member for member in members_of(window)}


def extents_of_members(members: dict[str, zipfile.ZipInfo], extents: Sequence[Extent]) -> dict[str, Extent]:
    """The extent of each non-empty storage, by key. Reads no local header, which could mean decoding a block."""
    storages = sorted((m.header_offset, name, m) for name, m in members.items() if name.startswith("data/"))
    filled = [(name, member) for _, name, member in storages if member.file_size]
    extents = [extent for extent in extents if extent.length]
    if len(filled) != len(extents):
        raise NotUnderstood
    for (_, member), extent in zip(filled, extents, strict=True):
        is_there = 0 < extent.offset - member.header_offset <= LONGEST_HEADER and extent.length == member.file_size
        if not is_there or member.compress_type != zipfile.ZIP_STORED:
            raise NotUnderstood
    return {name.removeprefix("data/"): extent for (name, _), extent in zip(filled, extents, strict=True)}


def parse_zip(window: Window) -> list[Extent]:
    members = zip_members(window)
    if "data.pkl" not in members:
        if members and members.keys() <= {"version", "byteorder", ".data/serialization_id"}:
            raise NotWhole("the save was interrupted before it wrote anything")
        raise NotUnderstood
    pickled = read_member(window, members["data.pkl"])
    storages = _storages(walk(io.BytesIO(pickled), window.budget), window.budget)
    # torch closes the zip properly even when a save is interrupted.
    if missing := sum(f"data/{key}" not in members for key in storages):
        raise NotWhole(f"the save was interrupted: {missing} of its {len(storages)} tensors are missing")
    extents = []
    for key, storage in storages.items():
        member = members[f"data/{key}"]
        offset = window.start + payload_offset(window, member)
        extents.append(Extent(offset, member.file_size, storage.dtype, storage.name, storage.shape))
    return extents


def parse_legacy(window: Window) -> list[Extent]:
    contents, keys, offset = _legacy_pickles(window)
    storages, extents = _storages(contents, window.budget), []
    window.budget.spend(2 * len(keys))
    for key in keys:
        storage = storages.get(key) if isinstance(key, str) else None
        if storage is None or storage.length is None:
            raise NotUnderstood
        offset += 8  # the element count
        extents.append(Extent(window.start + offset, storage.length, storage.dtype, storage.name, storage.shape))
        offset += storage.length
    if offset > window.size:
        raise NotWhole(f"its last {offset - window.size} bytes are missing")
    return extents


def _legacy_pickles(window: Window) -> tuple[ParsedPickle, Sequence[Any], int]:
    """The saved object, its storages' keys, and the offset of their bytes. No header gives the pickles' length."""
    for size in _LEGACY_TRIES:
        stream = io.BytesIO(window.read_at(0, size))
        try:
            _magic, _version, _system, contents, keys = (walk(stream, window.budget) for _ in range(5))
        except CutShort:
            if size >= window.size:
                raise NotWhole("it is cut short before its tensors") from None
            continue
        if isinstance(keys.root, PickleNode):
            return contents, keys.root.items, stream.tell()
        break
    raise NotUnderstood


def _storages(contents: ParsedPickle, budget: Budget) -> dict[str, _Storage]:
    storages = {}
    budget.spend(_STEPS_PER_TENSOR * len(contents.persistent))
    for reference in contents.persistent:
        match reference.id:
            case ("storage", Global(name=kind), str(key), _, int(count), *_) if count >= 0:
                dtype, width = _STORAGES.get(kind, ("uint8", None))
                storages[key] = _Storage(dtype, count * width if width else None)
            case _:
                raise NotUnderstood
    named = set()
    for name, arguments, _ in tensors_in(contents.root, budget):
        _, _, key, _, count = arguments[0].id[:5]
        if key not in named:
            named.add(key)
            # Newer dtypes, such as fp8, have untyped storages. The tensor's seventh argument then names the dtype.
            own = arguments[6].name if len(arguments) > 6 and isinstance(arguments[6], Global) else None
            shape = _shape_if_whole(arguments, count)
            budget.spend(len(shape or ()))
            storages[key] = _Storage(own or storages[key].dtype, storages[key].length, name or None, shape)
    return storages


def _shape_if_whole(arguments: tuple[Any, ...], count: int) -> tuple[int, ...] | None:
    """The tensor's shape, if its elements are exactly those of its storage, in order."""
    _, offset, shape, strides, *_ = arguments
    if any(isinstance(flags, PickleNode) and flags.pairs for flags in arguments[6:]):  # lazily conjugated or negated
        return None
    if type(shape) is not tuple or type(strides) is not tuple or not is_shape(shape) or len(shape) != len(strides):
        return None
    if offset != 0 or math.prod(shape) != count:
        return None
    in_order = all(n == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape))
    return shape if in_order else None


def tensors_in(root: Any, budget: Budget, every_name: bool = False) -> Iterator[tuple[str, tuple[Any, ...], Above]]:
    """Each tensor's dotted path, the arguments that would rebuild it, and what holds it, valid until the next.

    By default, a container that is saved under several keys is searched only under the first, and one that is nested
    too deeply is skipped. With `every_name`, it is searched under each key, and too much nesting is an error.
    """
    above: Above = [("", None, iter([(None, root)]))]
    seen = set[int]()
    while above:
        parent, container, children = above[-1]
        for key, value in children:
            budget.spend(1)
            if not isinstance(value, PickleNode | tuple) or id(value) in seen:
                continue
            path = _join(parent, key)
            # A tensor with attributes of its own has its arguments in a tuple, inside another call.
            arguments = value.arguments if isinstance(value, PickleNode) else value
            arguments = arguments if type(arguments) is tuple else ()
            if 4 <= len(arguments) <= _MAX_ARGUMENTS and isinstance(arguments[0], Persistent):
                budget.spend(_STEPS_PER_TENSOR + len(path) // 16)
                yield path, arguments, above
            elif len(above) <= MAX_DEPTH:
                budget.spend(2)
                seen.add(id(value))
                above.append((path, value, _children(value, arguments)))
                break
            elif every_name:
                raise BeyondLimit
        else:
            above.pop()
            if every_name:
                seen.discard(id(container))


def _children(value: Any, arguments: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    if not isinstance(value, PickleNode):
        return enumerate(arguments)
    return chain(value.pairs, enumerate(value.items), ((None, child) for child in chain(arguments, [value.state])))


def _join(path: str, key: Any) -> str:
    if not isinstance(key, str | int):
        return path
    return (f"{path}.{key}" if path else str(key))[:MAX_NAME_LENGTH]
