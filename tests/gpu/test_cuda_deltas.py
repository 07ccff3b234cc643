import numpy as np
import pytest

from milepost.codec.base import Coding
from milepost.codec.block import Transform
from milepost.codec.cpu import CpuBackend
from milepost.errors import Corrupt
from support import delta_checks
from support.delta_checks import Series, compare, decode_against, encode_against, layers, mixed_precision, moved
from support.files import rounded, weights

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


@pytest.fixture
def series(cli, tmp_path):
    return Series(cli, tmp_path, device="cuda")


@pytest.mark.parametrize("count", [1, 31, 33, 4097, 70_001, 1_048_575])
def test_each_reads_what_the_other_writes(cuda, count):
    cpu, coding, old = CpuBackend(1), Coding("deflate", 64 << 10, True), weights(count)
    for distance in (0, 1e-6, 1e-3, 1):
        new = moved(old, distance, 1)
        cases = [(rounded(new), rounded(old), Transform.DIFFERENCE16), (new, old, Transform.DIFFERENCE32)]
        cases += [(new, rounded(new), Transform.RESIDUAL), (new, new, Transform.UNCHANGED)]
        for data, base, transform in ((a.tobytes(), b.tobytes(), c) for a, b, c in cases):
            for writer in (cuda, cpu):
                coded, stored = encode_against(writer, coding, data, base, transform)
                assert all(decode_against(reader, coding, coded, stored, base) == data for reader in (cuda, cpu))
            with pytest.raises(Corrupt):
                decode_against(cuda, coding, coded, stored, np.invert(np.frombuffer(base, "u1")).tobytes())
        for (data, base, _), width in zip(cases, (2, 4), strict=False):
            on_gpu, on_cpu = (compare(backend, data.tobytes(), base.tobytes(), width) for backend in (cuda, cpu))
            assert on_gpu.differs == on_cpu.differs
            assert not on_cpu.differs or on_gpu == pytest.approx(on_cpu, abs=0.02)


def test_the_last_byte_is_compared(cuda):
    base = weights(1_000_001).tobytes()
    assert compare(cuda, base[:-1] + b"\x01", base, 0).differs and not compare(cuda, base, base, 0).differs


def test_unchanged_tensors_are_stored_once(series):
    delta_checks.check_unchanged_tensors_are_stored_once(series)


@pytest.mark.parametrize(("distance", "ratio"), [(1e-3, 2), (1e-6, 40)])
def test_weights_that_moved_little_are_stored_as_differences(series, distance, ratio):
    delta_checks.check_differences(series, distance, ratio)


def test_masters_stay_residuals_and_tied_weights_duplicates(series):
    delta_checks.check_mixed_precision(series)


def test_nothing_grows(series):
    delta_checks.check_nothing_grows(series)


def test_gpus_and_cpus_take_turns_at_a_large_series(series):
    tensors = layers([40_000_001, 9_000_000, *[5000] * 600])
    for step, (device, algorithm) in enumerate(
        [("cpu", "auto"), ("cuda", "auto"), ("cuda", "zstd"), ("cpu", "auto")], 1
    ):
        series.device = device
        tensors |= {name: moved(tensors[name], 1e-4, step) for name in [*tensors][::2]}
        original, _ = series.add(mixed_precision(tensors, step), f"--algorithm={algorithm}")
        assert step == 1 or (original["difference"] > 80e6 and original["unchanged"] > 54e6)
        series.check(step, "cpu" if device == "cuda" else "cuda")


def test_an_archive_that_a_cpu_can_read_borrows_nothing_from_ans(series):
    files = {"model.safetensors": layers([2_000_000])}
    series.add(files, "--algorithm=ans")
    assert series.add(files, "--algorithm=ans")[0]["unchanged"]
    assert not series.add(files)[0]["unchanged"]
    series.check(3, "cpu")
