"""Writes a part's objects to the store."""

import hashlib

import numpy as np

from milepost.format import keys
from milepost.format.index import Index
from milepost.format.manifest import Part
from milepost.repository.transaction import Transaction


def finish_part(transaction: Transaction, key: str, index: Index) -> Part:
    """Write the index of packs that have been written."""
    data = index.serialise()
    transaction.catalog.store.put(keys.index(transaction.checkpoint, key), data)
    return Part(
        key=key,
        algorithm=index.coding.algorithm,
        packs=sum(1 for _ in index.packs()),
        pack_bytes=int(index.blocks["stored_length"].sum(dtype=np.int64)),
        index_bytes=len(data),
        index_sha256=hashlib.sha256(data).hexdigest(),
    )
