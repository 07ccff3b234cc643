"""Any ranges of an archive's files come back in memory, from the blocks that hold them and no others."""

import numpy as np
import pytest

from milepost.archive.read.memory_reader import MemoryReader, Wanted
from milepost.archive.read.reader import Archive, DamagedCopy
from milepost.codec.block import BLOCK_BYTES
from milepost.codec.cpu import CpuBackend
from milepost.codec.memory import copy_on_host, span_of
from milepost.errors import Corrupt
from milepost.repository.catalog import Catalog
from milepost.stores.directory import DirectoryStore
from support.files import flip_bit, packs, save_weights
from support.mixed_precision import save_sharded


class HostAsGpu(CpuBackend):
    """Has a GPU's large batches, and takes the host's memory for that of GPU 0."""

    batch_bytes = 32 << 20

    def __init__(self):
        super().__init__(1)
        self.buffer, self.batches = self.lane(0).buffer, 0

    def lane_on(self, number, gpu):
        return self

    def decode_to(self, coding, blocks, moves):
        self.batches += 1
        decoded = span_of(self.lane(0).decode(coding, blocks, True)).address
        for start, address, length in moves:
            copy_on_host(address, decoded + start, length)


@pytest.fixture
def reader_of(cli, tmp_path):
    def archive(path):
        cli("archive", path, tmp_path / "store", "--threads=1")
        [copy] = Catalog(store := DirectoryStore(tmp_path / "store")).scan().copies.values()
        return MemoryReader(Archive(store, copy.manifest))

    return archive


def read(reader, backend, gpu, ranges):
    buffers = [bytearray(length) for _, _, length in ranges]
    spans = [span_of(buffer)._replace(gpu=gpu) for buffer in buffers]
    reader.fill(backend, [Wanted(path, offset, span) for (path, offset, _), span in zip(ranges, spans, strict=True)])
    return buffers


@pytest.mark.parametrize("gpu", [None, 0])
def test_overlapping_and_empty_ranges_of_residuals_and_duplicates(reader_of, tmp_path, gpu):
    files = {path.name: path.read_bytes() for path in save_sharded(tmp_path / "step-1").iterdir()}
    reader, random = reader_of(tmp_path / "step-1"), np.random.default_rng(0)
    for path, data in files.items():
        cuts = np.sort(random.integers(0, len(data) + 1, (3, 2))).tolist()
        cuts += [(len(data), len(data)), (len(data) - 1, len(data))]
        found = read(reader, HostAsGpu(), gpu, [(path, start, end - start) for start, end in cuts])
        assert found == [data[start:end] for start, end in cuts]


@pytest.mark.parametrize("gpu", [None, 0])
def test_blocks_that_lie_apart_share_a_batch_and_damage_between_them_is_not_fetched(reader_of, tmp_path, gpu):
    data = save_weights(path := tmp_path / "step-1.safetensors", 3 * BLOCK_BYTES // 2).read_bytes()
    reader, backend = reader_of(path), HostAsGpu()
    [pack] = packs(tmp_path / "store")
    between = next(block for block in next(reader.archive.packs()).blocks() if block.offset >= BLOCK_BYTES)
    flip_bit(pack, between.position + 1000)
    offsets = [5, 2 * BLOCK_BYTES + 5]
    assert read(reader, backend, gpu, [("", at, 99) for at in offsets]) == [data[at : at + 99] for at in offsets]
    assert backend.batches == (gpu is not None)
    with pytest.raises(DamagedCopy, match="fails its checksum"):
        read(reader, backend, gpu, [("", between.offset + 5, 99)])
    with pytest.raises(Corrupt, match="cut short"):
        read(reader, backend, gpu, [("", len(data) - 1, 2)])
