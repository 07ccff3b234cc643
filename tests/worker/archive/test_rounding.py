"""The arithmetic of keepCompact, against float64 and against PyTorch's own conversions."""

import numpy as np
import pytest
import torch

from milepost.archive.write.rounding import MANTISSA_BITS, Rounding
from milepost.tensorfiles.base import Extent


def rounded(values, bits, *weights):
    result = values.clone()
    extent = Extent(0, result.nbytes, str(values.dtype).removeprefix("torch."))
    Rounding(extent, bits, frozenset(weights)).apply(result.view(torch.uint8).numpy().data)
    return result


def bits_of(values):
    return values.view({2: torch.int16, 4: torch.int32}[values.itemsize])


def awkward(dtype):
    """Every 16-bit value. For fp32, each top half with low halves at and around the ties of bf16 and fp16."""
    tops = np.arange(1 << 16, dtype=np.uint32)
    if dtype != torch.float32:
        return torch.from_numpy(tops.astype(np.uint16)).view(dtype)
    lows = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xFFFF], np.uint32)
    random = np.random.default_rng(0).integers(1 << 32, size=100_000, dtype=np.uint32)
    return torch.from_numpy(np.append(tops[:, None] << 16 | lows, random)).view(dtype)


def check_keeps_its_kind(before, after):
    special = ~before.isfinite() | (before == 0)
    assert torch.equal(bits_of(after)[special], bits_of(before)[special])
    assert (after.isfinite() & (after != 0) & (after.signbit() == before.signbit()))[~special].all()
    return ~special


@pytest.mark.parametrize(
    ("dtype", "bits"), [("float32", 1), ("float32", 7), ("float32", 22), ("bfloat16", 3), ("float16", 7)]
)
def test_a_moment_becomes_the_nearest_value_that_is_neither_zero_nor_infinite(dtype, bits):
    after = rounded(before := awkward(getattr(torch, dtype)), bits)
    ordinary, limits = check_keeps_its_kind(before, after), torch.finfo(before.dtype)
    magnitude = before[ordinary].double().abs()
    unit = 2.0 ** (magnitude.clamp(min=limits.tiny).frexp().exponent.double() - 1 - bits)
    largest = (2 - 2.0**-bits) * 2.0 ** np.floor(np.log2(limits.max))
    nearest = ((magnitude / unit).round() * unit).clamp(limits.tiny * 2.0**-bits, largest)
    assert torch.equal(after[ordinary].double().abs(), nearest)
    assert not (bits_of(after)[ordinary] % (1 << MANTISSA_BITS[dtype] - bits)).any()
    assert torch.equal(bits_of(rounded(after, bits)), bits_of(after))


@pytest.mark.parametrize(
    ("weights", "bits"),
    [(["bfloat16"], 7), (["bfloat16"], 8), (["bfloat16"], 15), (["float16"], 10), (["bfloat16", "float16"], 15)],
)
def test_a_master_still_gives_the_same_weight(weights, bits):
    after = rounded(before := awkward(torch.float32), bits, *weights)
    ordinary = check_keeps_its_kind(before, after)
    for dtype in (getattr(torch, name) for name in weights):
        assert torch.equal(bits_of(after.to(dtype))[ordinary], bits_of(before.to(dtype))[ordinary])
    usual = (before.abs() > 1e-30) & (before.abs() < 6e4)
    assert ((after.double() / before.double() - 1).abs() < 2.0**-bits)[usual].all()
    if "bfloat16" in weights:
        assert not ((bits_of(after) & 0xFFFF == 0x8000) & (bits_of(after) != bits_of(before))).any()
    # With one type of weights, only a master that lies on one of fp16's ties, or rounds to zero, may need more bits.
    in_range = usual & (before.abs() > (1e-4 if "float16" in weights else 0))
    assert not (bits_of(after)[in_range] % (1 << 23 - bits)).any()
