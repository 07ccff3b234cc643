"""Describes a compact checkpoint: which tensors of the optimizer's state are rounded, and to how many bits."""

import io
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from milepost.archive.write.range_readers import RangeReader, Read
from milepost.archive.write.rounding import MANTISSA_BITS, RoundedReader, Rounding
from milepost.archive.write.splicing import SplicedSource
from milepost.format.checkpoint import Checkpoint, Precision
from milepost.format.file_tree import Entry
from milepost.layouts import optimizer_state as state
from milepost.layouts.optimizer_state import Inseparable
from milepost.layouts.weights import NamedExtents
from milepost.tensorfiles import safetensors, torch_save, zips
from milepost.tensorfiles.base import NotUnderstood, NotWhole, Window
from milepost.tensorfiles.dcp import SHARD_SUFFIX
from milepost.tensorfiles.pickles import walk

_CHECKSUMS = re.compile(r"(integrity|checksums?)\.\w+|(sha\d+|md5)sums|.*\.(sha\d+|md5|crc\w*)", re.IGNORECASE)
_FULL_BITS = MANTISSA_BITS["float32"]
_SAMPLES, _SAMPLE_BYTES = 8, 16


def with_rounded_state(original: RangeReader, planned: Checkpoint) -> tuple[Checkpoint, SplicedSource]:
    """Returns the description, with the bits that are really kept, and a view of the files with their state rounded.

    It reads little, and raises Inseparable if there is nothing to round. Read the view inside `following_zips`.
    """
    assert planned.precision
    roundings = {}
    for path, by_name in roundings_in(named := NamedExtents(original), planned.precision).items():
        is_a_shard = path.endswith(SHARD_SUFFIX)
        if safe := by_name if is_a_shard else _safe_to_round(original.window(named.files[path]), path, by_name):
            roundings[path] = safe
    if not roundings:
        raise Inseparable(
            "its optimizer state is in a file that cannot be changed, or shares memory with other tensors"
        )
    every = [rounding for of_file in roundings.values() for rounding in of_file]
    kept = Precision(
        moment_bits=min((r.bits for r in every if not r.weights), default=_FULL_BITS),
        master_bits=min((r.bits for r in every if r.weights), default=_FULL_BITS),
    )
    rounded = RoundedReader(original, roundings, {path: named.containers(path) for path in roundings})
    rounded.entries = [_dated_back(entry, kept) if entry.path in roundings else entry for entry in original.entries]
    return planned.replace(precision=kept, rounded=[*_samples(original, roundings)]), SplicedSource(rounded, {})


def roundings_in(named: NamedExtents, asked: Precision) -> dict[str, list[Rounding]]:
    """What to round in each file, as far as the names of files and tensors show. Raises Inseparable if nothing."""
    if listed := next((path for path in named.files if _CHECKSUMS.fullmatch(posixpath.basename(path))), None):
        raise Inseparable(f"{listed} may hold checksums of its files, which rounding would make wrong")
    if not (found := state.roundable(named.extents)):
        raise Inseparable("no optimizer state that can be rounded was found in it")
    roundings: dict[str, list[Rounding]] = {}
    for path, extent, weights in sorted(found, key=lambda one: (one[0], one[1].offset)):
        bits = max(asked.master_bits, *map(MANTISSA_BITS.__getitem__, weights)) if weights else asked.moment_bits
        if bits < MANTISSA_BITS[extent.dtype]:
            roundings.setdefault(path, []).append(Rounding(extent, bits, weights))
    if not roundings:
        raise Inseparable("its optimizer state has no more mantissa bits than compact keeps")
    return roundings


@contextmanager
def following_zips() -> Iterator[None]:
    """A zip's checksums are found only as it is read, since a DCP checkpoint has a zip for each tensor."""
    try:
        yield
    except (NotUnderstood, NotWhole):
        raise Inseparable("the checksums inside its files cannot be found") from None


def _samples(original: RangeReader, roundings: Mapping[str, Sequence[Rounding]]) -> Iterator[tuple[str, int, str]]:
    """A few values from the middle of some tensors, as they are once rounded, if that has changed them."""
    every = [(path, rounding) for path, of_file in roundings.items() for rounding in of_file]
    for path, rounding in every[:: 1 + len(every) // (_SAMPLES + 1)]:
        start, length = rounding.extent[:2]
        offset = start + length // (2 * _SAMPLE_BYTES) * _SAMPLE_BYTES
        original.fill([Read(path, offset, data := memoryview(bytearray(min(length, _SAMPLE_BYTES))))])
        exact = data.hex()
        rounding.apply(data)
        yield from [(path, offset, data.hex())] * (data.hex() != exact)


def _dated_back(entry: Entry, kept: Precision) -> Entry:
    """A file is known by its name, size and time, so a rounded one needs another time, even on a coarse clock."""
    microseconds = 1_000_000 + 100 * kept.moment_bits + kept.master_bits
    return entry._replace(mtime_ns=entry.mtime_ns - 1000 * microseconds)


def _safe_to_round(window: Window, path: str, roundings: Sequence[Rounding]) -> list[Rounding]:
    """Leaves out what is in a file of another format, and each storage that a tensor of another kind shares."""
    head = window.read_at(0, 32)
    if not head.startswith(zips.ZIP_MAGIC):
        return [*roundings] if safetensors.looks_like(head) else []
    try:
        members = torch_save.zip_members(window)
        order = zips.read_member(window, members["byteorder"]) if "byteorder" in members else b"little"
        if "data.pkl" not in members or order != b"little":
            return []
        pickled = walk(io.BytesIO(zips.read_member(window, members["data.pkl"])), window.budget)
        names: dict[str, list[str]] = {}
        for name, arguments, _ in torch_save.tensors_in(pickled.root, window.budget, every_name=True):
            names.setdefault(arguments[0].id[2], []).append(name)
    except (NotUnderstood, NotWhole):
        return []
    mixed = {shared[0] for shared in names.values() if len({state.kind_of(path, name) for name in shared}) > 1}
    return [rounding for rounding in roundings if rounding.extent.name not in mixed]
