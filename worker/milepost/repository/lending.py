"""Chooses the archive whose packs a new one may borrow, and keeps it while that is being written."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from milepost.errors import Corrupt, NotFound
from milepost.format.manifest import Manifest, Part
from milepost.repository.transaction import Transaction


class Lender(NamedTuple):
    """An archive with deltas that a writer compares its tensors with."""

    manifest: Manifest
    parts: list[Part]
    """The parts worth reading. A writer of one rank's or one node's files may leave out those of the others."""
    archives: Collection[str]
    """The ids of all archives in the store. A pack that none of them wrote is kept for its borrowers alone."""


def choose_lender(transaction: Transaction, saved_at: float, algorithm: str, slot: str | None = None) -> Lender | None:
    """Picks the sound archive that was saved nearest in time, and holds it until the transaction ends.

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
    for manifest in candidates:
        with suppress(NotFound, Corrupt):
            transaction.borrow_from(manifest)
            return Lender(manifest, manifest.parts, copies.keys())
    return None
