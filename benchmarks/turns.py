"""Archives, reads back and restores with and without the search for redundancy, in turns.

`python -m benchmarks.turns SOURCE DIRECTORY DEVICE THREADS SECONDS`. It makes the calls that the commands make, but in
one process: starting CUDA for each would leave time for too few turns.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.bench import check_same, clear
from milepost.archive.transfer import Stopwatch, Transfer
from milepost.operations.archive_path import archive_path
from milepost.repository.catalog import Catalog
from milepost.repository.contents import Copy
from milepost.restore.origins import Origin
from milepost.restore.restorer import restore
from milepost.stores import open_store


def take_turn(
    transfer: Transfer, source: Path, directory: Path, reduces: bool, compares: bool = False
) -> dict[str, Any]:
    transfer.backend.reduces = reduces
    catalog = Catalog(open_store(directory / "store"))
    archived = archive_path(source, catalog, transfer, "auto")
    watch = Stopwatch()
    transfer.verify(catalog, archived.manifest)
    read_back = watch.lap()
    restored = restore([Origin(None, catalog, Copy(archived.manifest))], directory / "out", transfer)
    if compares:
        check_same(source, restored.path)
    clear(directory)
    seconds = {"archive": archived.seconds, "read-back": read_back, "restore": restored.seconds}
    return {"reduces": reduces, "storedBytes": archived.manifest.stored_bytes, "seconds": seconds}


def take_turns(transfer: Transfer, source: Path, directory: Path, seconds: float) -> list[dict[str, Any]]:
    deadline = time.monotonic() + seconds
    # This one does not count: it alone would pay for the lanes, the kernels and memory that was never used before.
    take_turn(transfer, source, directory, reduces=True, compares=True)
    turns, order, watch = [], [False, True], Stopwatch()
    while True:
        turns += [take_turn(transfer, source, directory, reduces) for reduces in order]
        order.reverse()
        if time.monotonic() + watch.lap() > deadline:
            return turns


if __name__ == "__main__":
    source, directory, device, threads, seconds = sys.argv[1:]
    print(json.dumps(take_turns(Transfer(device, int(threads)), Path(source), Path(directory), float(seconds))))
