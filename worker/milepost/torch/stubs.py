"""The small file that the Lightning plug-in leaves at a checkpoint's path, and that names the archive.

`load_from_checkpoint` bypasses plug-ins and calls `torch.load` on the path. So a stub is a file in torch's older,
unzipped format, and the one object in it is a call of `milepost.torch.lightning.load_from_store`.
"""

import json
import os
import pickle
import re
import struct
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from fsspec.core import url_to_fs
from pydantic import BaseModel, ValidationError
from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION

from milepost.errors import Corrupt
from milepost.format.checkpoint import TOKEN, Token
from milepost.repository.leases import leased
from milepost.torch.checkpoints import catalog_of
from milepost.torch.loading import MapLocation, load_by_id
from milepost.torch.options import Options
from milepost.torch.save_lock import save_lock

_PREAMBLE = pickle.dumps(MAGIC_NUMBER, 2) + pickle.dumps(PROTOCOL_VERSION, 2) + pickle.dumps({}, 2)
_HEAD = _PREAMBLE + pickle.PROTO + b"\2" + pickle.GLOBAL + b"milepost.torch.lightning\nload_from_store\n"
_TAIL = pickle.TUPLE1 + pickle.REDUCE + pickle.STOP + pickle.dumps([], 2)
_STRING = struct.Struct("<cI")
_MAX_BYTES = 1 << 16
# Earlier releases wrote a stub as this line of text.
_LINE = re.compile(rf"Milepost checkpoint (?:({TOKEN})|pending) in (.*)".encode())
_PROCESS_BEGAN_AT = time.time()
# A background save takes its lease within this time of its start.
_LEASE_DELAY_SECONDS = 30
_POLL_SECONDS = 0.2


class Stub(BaseModel):
    """The contents of a stub: the archives that hold the checkpoint of one path."""

    store: str
    name: str
    ids: list[Token]
    """Newest first. A save adds its id at once, and drops the earlier ones when it has been read back."""
    is_first: bool = False
    """Whether no save to this path has finished yet. The newest archive of the same name is then used."""
    saving_since: float | None = None

    def load(self, map_location: MapLocation, weights_only: bool, options: Options) -> Any:
        """Loads the newest of the archives that was committed, after waiting for a save that this job has under way."""
        id_ = self._committed() or (None if self.is_first else self.ids[0])
        return load_by_id(self.store, None if id_ else self.name, id_, map_location, "", weights_only, options)

    def is_lost(self) -> bool:
        """Whether the first save to this path was cut off, and the store has no other archive of its name."""
        if not self.is_first or self._committed():
            return False
        return all(copy.checkpoint.name != self.name for copy in catalog_of(self.store).scan().copies.values())

    def _committed(self) -> str | None:
        with save_lock().held():  # which waits for this process's own save
            while self._is_being_saved_by_another_rank():
                time.sleep(_POLL_SECONDS)
        return next(filter(catalog_of(self.store).manifest, self.ids), None)

    def _is_being_saved_by_another_rank(self) -> bool:
        """Whether rank 0 is still saving this path. Other ranks may ask for it as soon as rank 0's call returns.

        A save from before this process began was cut off by a crash, though its lease may not have expired.
        """
        began_at, catalog = self.saving_since or 0, catalog_of(self.store)
        if not (dist.is_initialized() and dist.get_rank() and began_at > _PROCESS_BEGAN_AT):
            return False
        # Look at the lease before the manifest, since the lease is released after the commit.
        is_live = time.time() < began_at + _LEASE_DELAY_SECONDS or self.ids[0] in leased(catalog.store, writing=True)
        return is_live and not catalog.manifest(self.ids[0])


def parse_stub(text: str | bytes) -> Stub:
    with suppress(ValidationError):
        if (stub := Stub.model_validate_json(text)).ids:
            return stub
    raise Corrupt(f"this file of Milepost's Lightning plug-in is damaged; load its checkpoint by name: {text!r:.300}")


class StubFile:
    """One of Lightning's paths, which may also hold an ordinary checkpoint, a link, or nothing."""

    def __init__(self, path: Any) -> None:
        self._files, self.path = url_to_fs(os.fspath(path))

    def exists(self) -> bool:
        return bool(self._files.exists(self.path))

    def read(self) -> Stub | None:
        """Returns the stub at this path, or None if the path is missing or holds something else."""
        with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            data = self._files.cat_file(self.path, 0, _MAX_BYTES)
            if data.startswith(_HEAD):
                return parse_stub(data[len(_HEAD) + _STRING.size : -len(_TAIL)])
            if line := _LINE.match(data):
                ids, name = [line[1].decode()] if line[1] else [], os.path.basename(self.path)
                return Stub(store=line[2].decode(errors="replace"), name=name, ids=ids, is_first=not ids)
        return None

    def read_own(self) -> Stub | None:
        """Like `read`, but also returns None for an unreadable stub, and for a link, which owns no archive."""
        with suppress(Corrupt, OSError):
            return None if os.path.islink(self.path) else self.read()
        return None

    def write(self, stub: Stub) -> None:
        text = json.dumps(stub.model_dump(exclude_defaults=True), separators=(",", ":")).encode()
        self._files.makedirs(os.path.dirname(self.path), exist_ok=True)
        self._files.pipe_file(
            staged := f"{self.path}.tmp", _HEAD + _STRING.pack(pickle.BINUNICODE, len(text)) + text + _TAIL
        )
        self._files.mv(staged, self.path)
