"""Each target takes bytes and an empty directory. It adds the lengths and checksums, and calls what Milepost would.

A refusal is a MilepostError. Any other exception, or a failed assertion, is a fault.
"""

import io
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fuzz import mutations
from milepost.archive.chunking import segments_of
from milepost.archive.read.extraction import extract, extract_ranges, finish_ranges, ranges_of
from milepost.archive.read.partial import PartialRestore, extract_partial
from milepost.archive.read.reader import Archive
from milepost.archive.shares import Delivery, Share
from milepost.cli import views
from milepost.codec.base import Coding, Stored
from milepost.codec.block import BLOCK_BYTES, MIN_FRAME_BYTES, max_stored_size
from milepost.codec.cpu import CpuBackend
from milepost.errors import Corrupt, MilepostError
from milepost.format.annotations import Annotation
from milepost.format.checkpoint import Rollback
from milepost.format.file_tree import scan
from milepost.format.manifest import read_manifest
from milepost.format.records import read_record
from milepost.inventory.source import describe
from milepost.layouts.lightning import Lightning
from milepost.nodelocal.coordination_log import Answer, StartDecision
from milepost.planner import history
from milepost.planner.placement import place
from milepost.repository.catalog import Marker
from milepost.restore.in_shares import SharedRestore
from milepost.stores.directory import DirectoryStore
from milepost.tensorfiles.base import NotUnderstood
from milepost.tensorfiles.pickles import walk
from milepost.tensorfiles.torch_values import read_values
from milepost.workspace.directory import remove
from milepost.workspace.journal import Start
from support import forged

HERE = Path(__file__).parent
RECORDS = {
    model.__name__: model
    for model in (Marker, Rollback, Annotation, Delivery, SharedRestore, Start, StartDecision, Answer)
}
ALGORITHMS = ("zstd", "deflate", "none", "ans")
PAYLOAD = {"a/w.safetensors": bytes(range(96)), "b": b"text"}
_backend = cache(lambda: CpuBackend(1))


def must_not_run():
    """The seeds' pickles call this, if anything unpickles them."""
    os.abort()


def _ignore(_):
    pass


def _opened(store):
    manifest = read_manifest((store / f"manifests/{forged.ID}.json").read_bytes(), "it")
    return Archive(DirectoryStore(store), manifest)


def _files(work, files):
    """Parse them, and export their tensors from an archive that has the extents that were found."""
    root = work / "in"
    root.mkdir()
    for name, data in files.items():
        (root / name).write_bytes(data)
    extents = {name: parsed.extents for name, parsed in scan(root).parsed.items()}
    for name, data in files.items():
        lengths = [segment.length for segment in segments_of(len(data), extents[name])]
        assert sum(lengths) == len(data) and all(length > 0 for length in lengths)
    if not any(extents.values()):
        return
    entries = [forged.ROOT, *(forged.file(name, len(data)) for name, data in files.items())]
    archive = _opened(forged.forge(work / "store", entries, files, extents))
    with suppress(MilepostError):
        extract_partial(archive, PartialRestore(tensors=["*"]), work / "out", _backend(), _ignore)
        assert not scan(work / "out").parsed["model.safetensors"].flaw


def _file(name):
    return lambda data, work: _files(work, {name: data})


def _zipped(pickled):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("x/data.pkl", pickled)
        for key in range(8):
            archive.writestr(f"x/data/{key}", bytes(range(96)))
    return stream.getvalue()


def safetensors(data, work):
    _files(work, {"x.safetensors": len(data).to_bytes(8, "little") + data + bytes(256)})


def torch_pickle(data, work):
    _files(work, {"x.pt": _zipped(data)})


def torch_values(data, work):
    """As far as the manifest that would hold what was read."""
    (path := work / "step=1.ckpt").write_bytes(_zipped(data))
    json.dumps(read_values(path, "global_step", "callbacks", "step"))
    layout, tree = Lightning(), scan(path)
    checkpoint = describe(path.name, layout.step(path, guessing=False), layout, tree, layout.inspect(tree, 0))
    assert read_record(type(checkpoint), checkpoint.sealed(), "it").name == path.name


def dcp_metadata(data, work):
    _files(work, {".metadata": data, "__0_0.distcp": (HERE / "seeds/dcp_shard/zips").read_bytes()})


def dcp_shard(data, work):
    form = "zips" if data.startswith(b"PK") else "safetensors"
    _files(work, {".metadata": (HERE / "seeds/dcp_metadata" / form).read_bytes(), "__0_0.distcp": data})
    (work / "in/.metadata").unlink()
    assert scan(work / "in").parsed


def pickles(data, _):
    with suppress(NotUnderstood):
        walk(stream := io.BytesIO(data))
        assert data[stream.tell() - 1] == ord(".")


def manifest(data, _):
    try:
        read = read_manifest(forged.seal(data), "it")
    except MilepostError:
        return
    checkpoint = read.checkpoint
    json.dumps(views.archive_json(read), allow_nan=False)
    assert views.compression(read) and views.speed(checkpoint.original_bytes, 1) and read.copy_id
    for name in filter(None, (checkpoint.name, checkpoint.best, *checkpoint.also_best, *checkpoint.pointers)):
        assert os.path.split(os.path.normpath(b"/root/" + os.fsencode(name))) == (b"/root", os.fsencode(name))
    [placed] = place([checkpoint], [checkpoint], [], {}, [])
    history.lineage([placed], history.current_forks([placed]))
    read_record(type(placed), placed.sealed(), "what is derived from it")
    assert read_manifest(read.sealed(), "its copy").parts[0].key == read.parts[0].key


def records(data, _):
    for model in RECORDS.values():
        try:
            record = read_record(model, forged.seal(data), "it")
        except Corrupt:
            continue
        read_record(model, record.sealed(), "its copy")
        assert not isinstance(record, Rollback) or record.token


def _restore_in_every_way(work, index):
    _, _, pack = forged.contents([[path] for path in PAYLOAD], PAYLOAD)
    try:
        archive = _opened(forged.write_store(work / "store", index, pack))
    except MilepostError:
        return

    def in_shares(root):
        for number in range(2):
            extract_ranges(archive, root, ranges_of(Share(number, 2), archive.entries), _backend(), _ignore, False)
        finish_ranges(root, archive.entries)

    for restore in (
        lambda root: extract(archive, root, _backend(), _ignore),
        lambda root: extract_partial(archive, PartialRestore(["*"]), root, _backend(), _ignore),
        lambda root: extract_partial(archive, PartialRestore(tensors=["*"]), root, _backend(), _ignore),
        in_shares,
    ):
        with suppress(MilepostError, OSError):  # The second is for a name that the file system refuses.
            restore(work / "out")
        assert {*os.listdir(work)} <= {"store", "out"}
        remove(work / "out")


def index(data, work):
    """The index's JSON, with the table as a field of it."""
    try:
        description = json.loads(data)
        stored = forged.index_of(description, description.pop("table"))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        stored = forged.index_of(data)
    _restore_in_every_way(work, stored)


def index_frame(data, work):
    _restore_in_every_way(work, data)


def block(data, _):
    """A byte for the algorithm, a byte for the frame size, and a stored block. The index agrees with its header."""
    coding = Coding(ALGORITHMS[sum(data[:1]) % 4], MIN_FRAME_BYTES << sum(data[1:2]) % 11)
    stored, lane = data[2:], _backend().lane(0)
    count = min(64, int.from_bytes(stored[:4], "little"))
    length = sum(int.from_bytes(stored[4 + 8 * n : 8 + 8 * n], "little") for n in range(count))
    length = min(max(1, length), BLOCK_BYTES)
    if len(stored) <= max_stored_size(length):
        lane.buffer[: len(stored)] = stored
        with suppress(MilepostError):
            assert len(lane.decode(coding, [Stored(length, len(stored), 0, zlib.crc32(stored))], True)) == length


class Target(NamedTuple):
    call: Callable
    mutate: Callable

    def run(self, data, work):
        """`work` is made, and removed unless the input fails."""
        work.mkdir()
        self.call(data, work)
        shutil.rmtree(work)


TARGETS = {
    "safetensors": Target(safetensors, mutations.of_json),
    "torch_zip": Target(_file("x.pt"), mutations.of_bytes),
    "torch_pickle": Target(torch_pickle, mutations.of_pickles),
    "torch_legacy": Target(_file("x.pt"), mutations.of_pickles),
    "torch_values": Target(torch_values, mutations.of_pickles),
    "dcp_metadata": Target(dcp_metadata, mutations.of_pickles),
    "dcp_shard": Target(dcp_shard, mutations.of_bytes),
    "npy": Target(_file("x.npy"), mutations.of_bytes),
    "npz": Target(_file("x.npz"), mutations.of_bytes),
    "pickles": Target(pickles, mutations.of_pickles),
    "manifest": Target(manifest, mutations.of_json),
    "records": Target(records, mutations.of_json),
    "index": Target(index, mutations.of_json),
    "index_frame": Target(index_frame, mutations.of_bytes),
    "block": Target(block, mutations.of_bytes),
}
