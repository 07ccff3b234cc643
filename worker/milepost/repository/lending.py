"""Chooses the archives whose packs a new one borrows. `references` says why that is safe."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from milepost.errors import Corrupt, NotFound
from milepost.format.manifest import Manifest, PackRun, Part
from milepost.repository.catalog import Catalog
from milepost.repository.transaction import Transaction

PackName = tuple[str, int]
"""A shared pack's origin and number."""
# A number in a name. It is in group 1 if it tells apart what is saved side by side, and so is the same at every step.
_NUMBER = re.compile(r"((?:rank|shard|node|worker|gpu|seed|fold|(?<![a-z])[tpdm]p)[-_=]?\d+)|\d+(\.\d+)?", re.I)


class Lender(NamedTuple):
    """An archive with deltas that a writer compares its tensors with."""

    manifest: Manifest
    parts: list[Part]
    """The parts worth reading. A writer of one rank's or one node's files may leave out those of the others."""
    staying: Collection[str]
    """The ids of the archives that stay in the store. A pack that none of them wrote is for its borrowers alone."""


def choose_lenders(
    transaction: Transaction, name: str, saved_at: float, algorithm: str, slot: str | None = None
) -> list[Lender]:
    """Picks one or two sound archives for a writer to choose from, and holds them until the transaction ends.

    The first is the nearest in time among those named like `name`, as `actor-100.pt` is like `actor-200.pt`. The
    second is the nearest of all, if that is another: it may be the same save under another name, or another model.

    `slot` is that of the run file that is being written, if it is one. Other run files never lend.
    """
    copies = transaction.catalog.scan_despite_damage().copies
    candidates = [
        copy.manifest
        for id_, copy in copies.items()
        if copy.manifest.has_deltas and not copy.damaged and id_ != transaction.checkpoint
        if not copy.checkpoint.run_file or copy.checkpoint.run_file.slot == slot
        if algorithm == "ans" or not copy.manifest.needs_gpu
    ]
    candidates.sort(key=lambda m: (abs(m.checkpoint.saved_at - saved_at), -m.checkpoint.original_bytes, -m.archived_at))
    lenders, series = list[Lender](), _series_of(name)
    for manifest in candidates:
        is_alike = _series_of(manifest.checkpoint.name) == series
        if is_alike or not lenders:
            with suppress(NotFound, Corrupt):
                transaction.borrow_from(manifest)
                lenders.insert(0, Lender(manifest, manifest.parts, copies.keys()))
                if is_alike:
                    break
    return lenders


def _series_of(name: str) -> str:
    return _NUMBER.sub(lambda number: number[1] or "#", name)


def lenders_of(catalog: Catalog, original: Manifest, wanted: set[PackName]) -> Iterator[Manifest]:
    """Yields sound archives that have some `wanted` packs of a copy of `original`, until no other has more of them."""
    copies = catalog.scan_despite_damage().copies.values() if wanted else ()
    sound, origins = (copy.manifest for copy in copies if not copy.damaged), {origin for origin, _ in wanted}
    for manifest in sorted(sound, key=lambda m: abs(m.checkpoint.saved_at - original.checkpoint.saved_at)):
        if found := wanted & pack_names(run for run in manifest.runs if run.origin in origins):
            wanted = wanted - found
            origins = {origin for origin, _ in wanted}
            yield manifest


def borrow_packs(transaction: Transaction, original: Manifest, wanted: set[PackName]) -> list[PackRun]:
    """Holds the archives of `lenders_of` until the transaction ends, and returns their runs."""
    runs = []
    for manifest in lenders_of(transaction.catalog, original, wanted):
        with suppress(NotFound, Corrupt):
            transaction.borrow_from(manifest)
            runs += manifest.runs
    return runs


def pack_names(runs: Iterable[PackRun]) -> set[PackName]:
    return {(run.origin, number) for run in runs for number in run.numbers}
