"""The compiled core does what the NumPy reference does, with each instruction set that this processor has."""

import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.codec.base import Coding, Stored
from milepost.codec.block import Segment, Transform
from milepost.codec.cpu import CpuBackend
from milepost.codec.frames import FrameCoder
from milepost.codec.statistics import Measurement
from milepost.core import PATH, load_core
from milepost.errors import Corrupt
from support import float_checks
from support.blocks import RESIDUAL, comes_back, encode_as, original, sample_batches
from support.codec_checks import MALFORMED, check_exact_or_refused, check_refused
from support.delta_checks import compare, decode_against, encode_against
from support.files import rounded, second_moments, weights

pytestmark = pytest.mark.slow
EXAMPLES = settings(max_examples=int(os.environ.get("MILEPOST_EXAMPLES", "100")), deadline=None, derandomize=True)
CORE, REFERENCE = CpuBackend(1), CpuBackend(1)
CORE.core, REFERENCE.core = load_core(Path(os.environ.get("MILEPOST_TEST_CORE", PATH))), None


@pytest.fixture(autouse=True, scope="module", params=["baseline", "vector", "wide vector"])
def instruction_set(request):
    assert CORE.core, "the core is not built"
    if CORE.core.milepost_limit_instruction_set(request.param_index) == request.param_index:
        yield
    else:
        pytest.skip(f"this processor has no {request.param} instructions")
    CORE.core.milepost_limit_instruction_set(2)


@st.composite
def contents(draw, length):
    """Bytes like a tensor's, or drawn from any alphabet with any skew, with some constant runs."""
    random, count = np.random.default_rng(seed := draw(st.integers(0, 2**32))), length // 2 + 1
    kind = draw(st.sampled_from(["fp32", "bf16", "moments", "alphabet", "alphabet"]))
    if kind == "alphabet":
        alphabet = random.permutation(256) if draw(st.booleans()) else np.arange(256) + draw(st.integers(0, 255))
        odds = draw(st.floats(0.3, 1)) ** np.arange(draw(st.integers(1, 256)))
        values = random.choice(alphabet[: len(odds)].astype("u1"), length, p=odds / odds.sum())
    else:
        values = weights(count, seed)
        values = {"fp32": values, "bf16": rounded(values), "moments": np.square(values)}[kind]
    data = bytearray(values.tobytes()[:length])
    for _ in range(draw(st.integers(0, 2))):
        start, end = sorted(random.integers(0, length + 1, 2))
        data[start:end] = (draw(st.sampled_from([b"\0\0", b"ab", b"\xff\xff"])) * count)[: end - start]
    return bytes(data)


COUNTS = st.one_of(st.integers(1, 600), st.integers(600, 20_000), st.integers(130_900, 131_400))


@st.composite
def segments(draw):
    if draw(st.integers(0, 3)) == 0:
        rows, columns = draw(st.integers(32, 300)), draw(st.integers(32, 300))
        return draw(contents(4 * rows * columns)), 4, columns
    width = draw(st.sampled_from([1, 2, 4, 8]))
    return draw(contents(width * draw(COUNTS))), width


@st.composite
def batches(draw):
    batch = [draw(st.lists(segments(), min_size=1, max_size=3))]
    if draw(st.booleans()):
        masters = draw(contents(4 * (count := draw(COUNTS))))
        base = rounded(np.frombuffer(masters, "f4")).tobytes() if draw(st.booleans()) else draw(contents(2 * count))
        batch += [[(base, 2)], [(masters, RESIDUAL)]]
    return batch


FRAME_BYTES = st.sampled_from([4 << 10, 32 << 10, 256 << 10])


@EXAMPLES
@given(batches(), FRAME_BYTES, st.booleans())
def test_everything_before_the_entropy_coder_gives_the_same_bytes(batch, frame_bytes, reduces):
    coding = Coding("none", frame_bytes, reduces)
    stored = encode_as(CORE, coding, batch)
    assert stored == encode_as(REFERENCE, coding, batch)
    assert comes_back(CORE, coding, stored, batch) and comes_back(REFERENCE, coding, stored, batch)


@EXAMPLES
@given(batches(), st.sampled_from(["zstd", "zstd", "deflate"]), FRAME_BYTES)
def test_each_reads_what_either_writes(batch, algorithm, frame_bytes):
    coding = Coding(algorithm, frame_bytes, True)
    for stored in (encode_as(CORE, coding, batch), encode_as(REFERENCE, coding, batch)):
        assert comes_back(CORE, coding, stored, batch) and comes_back(REFERENCE, coding, stored, batch)


@st.composite
def with_bases(draw):
    """Some bytes, a base in which any share of them is a little different, and a transform."""
    transform, count = draw(st.sampled_from([Transform.DIFFERENCE16, Transform.DIFFERENCE32])), draw(COUNTS)
    base = np.frombuffer(draw(contents(count * (transform & 15))), f"<u{transform & 15}")
    random, reach = np.random.default_rng(count), 1 << draw(st.integers(0, 8 * base.itemsize))
    changes = random.integers(-reach, reach, count) * (random.random(count) < draw(st.sampled_from([0, 0.01, 0.5, 1])))
    return (base + changes).astype(base.dtype).tobytes(), base.tobytes(), transform


@EXAMPLES
@given(with_bases(), FRAME_BYTES)
def test_differences_are_the_same_bytes_and_are_estimated_alike(case, frame_bytes):
    data, base, transform = case
    coding = Coding("none", frame_bytes, True)
    assert encode_against(CORE, coding, *case) == encode_against(REFERENCE, coding, *case)
    coded, stored = encode_against(CORE, coding := coding._replace(algorithm="zstd"), *case)
    assert all(decode_against(backend, coding, coded, stored, base) == data for backend in (CORE, REFERENCE))
    of_core, of_reference = (tuple(compare(backend, data, base, transform & 15)) for backend in (CORE, REFERENCE))
    assert of_core == pytest.approx(of_reference, abs=0.01)


def test_the_sample_blocks_give_the_same_bytes():
    coding = Coding("none", 256 << 10, True)
    for batch in sample_batches():
        assert encode_as(CORE, coding, batch) == encode_as(REFERENCE, coding, batch)


def test_tensors_come_out_as_small_as_with_libzstd():
    masters, coding = weights(1 << 20), CORE.coding("zstd")
    for segment in [
        (masters.tobytes(), 4),
        (rounded(masters).tobytes(), 2),
        (second_moments(999, 1024).tobytes(), 4, 1024),
    ]:
        (of_core,), (of_reference,) = (encode_as(backend, coding, [[segment]]) for backend in (CORE, REFERENCE))
        assert len(of_core) < 1.001 * len(of_reference)


@pytest.mark.parametrize(("writer", "algorithm"), [(CORE, "zstd"), (REFERENCE, "deflate")])
def test_frames_of_floats_are_decoded_without_a_library(monkeypatch, writer, algorithm):
    batch = [[(weights(300_000).tobytes(), 4), (second_moments(300, 256).tobytes(), 4, 256)]]
    stored = encode_as(writer, coding := writer.coding(algorithm), batch)
    monkeypatch.setattr(FrameCoder, "decompress", lambda *_: pytest.fail("a library was used"))
    assert comes_back(CORE, coding, stored, batch)


@EXAMPLES
@given(batches(), st.sampled_from(["zstd", "deflate"]), st.floats(0, 0.999), st.integers(1, 255))
def test_damage_under_a_right_checksum_never_gives_other_bytes(batch, algorithm, where, mask):
    stored = encode_as(CORE, coding := CORE.coding(algorithm), batch)
    stored[0] = bytearray(stored[0])
    stored[0][int(where**3 * len(stored[0]))] ^= mask
    for backend in (CORE, REFERENCE):
        check_exact_or_refused(backend, coding, stored, batch)


@pytest.mark.parametrize("name", MALFORMED)
def test_the_reference_refuses_impossible_sizes_in_the_same_words(name):
    check_refused(CORE, name)
    check_refused(REFERENCE, name)


def test_checksums_agree_with_zlib_at_every_length_and_alignment():
    data = np.random.default_rng(0).bytes(700)
    for length in range(1, len(data)):
        encode_as(CORE, Coding("none", 4096), [[(data[: 1 + length % 64], 1)], [(data[:length], 1)]])


def test_blocks_in_memory_are_coded_where_they_lie_and_stay_unchanged():
    masters = weights(70_000)
    base, coding = rounded(masters), CORE.coding("zstd")
    batch = [[(base.tobytes(), 2)], [(masters.tobytes(), RESIDUAL)]]
    blocks = [[Segment(base.nbytes, 2)], [Segment(masters.nbytes, RESIDUAL)]]
    for backend in (CORE, REFERENCE):
        found = bytes(
            backend.lane(0).encode_on_host(coding, blocks, [base.ctypes.data, masters.ctypes.data], Measurement()).data
        )
        assert found == b"".join(encode_as(backend, coding, batch))
        assert masters.tobytes() == original(batch[1])


def test_a_batch_that_exceeds_the_buffers_is_refused():
    lane, coding = CORE.lane(0), CORE.coding("zstd")
    with pytest.raises(Corrupt, match="larger than its buffer"):
        lane.decode(coding, [Stored(1, len(lane.buffer) + 1, 0, 0)], want_data=True)
    (stored,) = encode_as(CORE, coding, [[(zeros := bytes(4 << 20), 4)]])
    lane.buffer[: 2 * len(stored)] = 2 * stored
    with pytest.raises(Corrupt, match="larger than its buffer"):
        lane.decode(
            coding, 2 * [Stored(len(zeros), len(stored), zlib.crc32(zeros), zlib.crc32(stored))], want_data=True
        )


@pytest.mark.parametrize("dtype", float_checks.DTYPES)
def test_statistics_agree_with_torch(dtype):
    for backend in (CORE, REFERENCE):
        float_checks.check_statistics(backend, dtype)


def test_each_of_thousands_of_ranges_gets_its_own_statistics():
    float_checks.check_thousands_of_ranges(CORE)
