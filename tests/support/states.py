"""Training states with everything that is awkward to save, and their comparison. It imports no Milepost."""

import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import torch

DTYPES = [
    getattr(torch, name)
    for name in (  # noqa: SIM905
        "float64 float32 float16 bfloat16 complex64 complex128 int64 int32 int16 int8 uint8 uint16 uint32 uint64 "
        "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    ).split()
]


def normal(*shape, seed=0, device="cpu", dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02).to(device, dtype)


def dense_state(device="cpu", seed=0):
    """What both torch.save and DCP take. On a GPU, some of it stays on the CPU."""
    generator = torch.Generator().manual_seed(seed)

    def any_bits(dtype):
        noise = torch.randint(256, (37, 41 * dtype.itemsize), dtype=torch.uint8, generator=generator)
        return noise.view(dtype).to(device)

    base = normal(1100, 1001, seed=seed, device=device)
    waves = torch.view_as_complex(normal(300, 2, seed=seed, device=device))
    return {
        "dtypes": {str(dtype)[6:]: any_bits(dtype) for dtype in DTYPES},
        "mask": base[:9] > 0,
        "model": OrderedDict(weight=base, tied=base, half=normal(513, 1023, seed=seed, device=device).bfloat16()),
        "views": {
            "rows": base[3:700],
            "columns": base[:, 5:9],
            "transposed": normal(70, 90, seed=seed, device=device).T,
            "odd": base.view(-1)[1:3001],
            "conjugated": waves.conj(),
        },
        "empty": torch.empty(0, 5, device=device),
        "scalar": normal(seed=seed, device=device),
        "on_cpu": {"step": torch.tensor(7.0 + seed), "moment": normal(400, 300, seed=seed + 1)},
        "settings": {"lr": 0.001 * (1 + seed), "betas": (0.9, 0.95 - seed), "name": f"run {seed}"},
    }


def full_state(device="cpu", seed=0):
    """Adds what only torch.save takes."""
    return dense_state(device, seed) | {
        "parameter": torch.nn.Parameter(normal(20, 30, seed=seed, device=device)),
        "expanded": normal(1, 6, seed=seed, device=device).expand(4, 6),
        "sparse": torch.eye(40, device=device).to_sparse(),
        "meta": torch.empty(3, 4, device="meta"),
        "others": [None, b"\x00\xff", {1: {2, 3}}, torch.Size([2]), torch.bfloat16],
    }


def mixed_state(device="cpu"):
    """bf16 weights, two of them tied, with their masters, a second moment, and an expert that was never used."""
    masters = {"embedding": normal(1500, 1001, device=device), "up": normal(640, 512, seed=1, device=device)}
    model = {name: master.bfloat16() for name, master in masters.items()}
    rows, columns = (normal(*shape, seed=2, device=device).mul(50).exp() for shape in ((640, 1), (512,)))
    moments = {"up.exp_avg_sq": rows * columns, "idle.exp_avg": torch.zeros(500_000, device=device)}
    return {"model": model | {"head": model["embedding"]}, "master": masters, "optimizer": moments}


def check_stored_once(inspected):
    """For an archive of `mixed_state`."""
    ratios = {row["component"]: row["originalBytes"] / row["storedBytes"] for row in inspected["components"]}
    assert ratios["master weights"] > 1.98 and ratios["second moment"] > 1.4 and ratios["first moment"] > 1000
    assert sum(row["storedBytes"] for row in inspected["components"] if row["component"] == "weights") < 2_500_000


def blank(state):
    """Something to load into."""
    if isinstance(state, dict):
        return {key: blank(value) for key, value in state.items()}
    if isinstance(state, torch.Tensor):
        noise = torch.full((state.numel() * state.itemsize,), 0x55, dtype=torch.uint8, device=state.device)
        return noise.view(state.dtype).view(state.shape) if state.numel() else torch.empty_like(state)
    return None


def bits(tensor):
    dense = tensor.detach().to_dense().cpu().resolve_conj()
    return dense.contiguous().view(-1).view(torch.uint8) if dense.numel() else torch.empty(0)


def assert_same(found, expected, devices=True, path=""):
    """Bit for bit, so that a NaN equals itself."""
    if isinstance(expected, dict):
        assert list(found) == list(expected), path
        for key in expected:
            assert_same(found[key], expected[key], devices, f"{path}/{key}")
    elif isinstance(expected, torch.Tensor):
        assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape), path
        assert not devices or found.device == expected.device, path
        assert expected.is_meta or torch.equal(bits(found), bits(expected)), path
    else:
        assert found == expected, path


def assert_still_shared(state):
    storages = [state["model"]["weight"], state["model"]["tied"], state["views"]["rows"], state["views"]["columns"]]
    assert len({tensor.untyped_storage().data_ptr() for tensor in storages}) == 1
    assert state["views"]["transposed"].stride() == (1, 90) and state["parameter"].requires_grad


def check_without_milepost(file, directory, device="cpu"):
    """That plain torch reads these as `full_state` and `dense_state`."""
    subprocess.run([sys.executable, "-W", "ignore", Path(__file__), file, directory, device], check=True)


if __name__ == "__main__":
    sys.modules["milepost"] = None  # so that importing it fails
    import zipfile

    import torch.distributed.checkpoint as dcp

    file, directory, device = sys.argv[1:]
    assert zipfile.ZipFile(file).testzip() is None
    for mmap in (False, True):
        loaded = torch.load(file, weights_only=True, mmap=mmap)
        assert_same(loaded, full_state(device))
        assert_still_shared(loaded)
    loaded = blank(dense_state(device))
    dcp.load(loaded, checkpoint_id=directory)
    assert_same(loaded, dense_state(device))
