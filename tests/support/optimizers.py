"""Training states with a real optimizer's, in the forms that keepWeights must take apart, and keepCompact round."""

import io
import pickle
import struct
import time
import zipfile

import torch


def trained(seed, width=16, optimizer=torch.optim.AdamW):
    """With a tied weight and buffers."""
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, width)]
    layers[2].weight = layers[0].weight
    model = torch.nn.Sequential(*layers)
    optimizer = optimizer(model.parameters())
    model(torch.randn(4, width)).square().mean().backward()
    optimizer.step()
    return model, optimizer


def state_of(step, **options):
    model, optimizer = trained(step, **options)
    return {"optimizer": optimizer.state_dict(), "model": model.state_dict(), "step": step}


def mixed_precision(step, count=4096):
    master = torch.randn(count, generator=torch.Generator().manual_seed(step)) * 0.02
    return {"model.w": master.bfloat16(), "master.w": master, "exp_avg.w": master.sin(), "exp_avg_sq.w": master**2}


def save_steps(run, *steps):
    for step in steps:
        time.sleep(0.01)  # Each is later than the one before, as it would be with training in between.
        torch.save(state_of(step), run.source / f"step-{step}.pt")


def tier(name, keep, weights=None):
    return {"path": name, "keep": keep} | ({"keepWeights": weights} if weights else {})


def held(run, name):
    """The steps that a tier has whole, and those that it has the weights of."""
    archives = run.cli("list", run.root / name)
    return [[archive["step"] for archive in archives if archive["resumable"] == whole] for whole in (True, False)]


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected) and type(found) is type(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert found.dtype == expected.dtype and torch.equal(found, expected)
    else:
        assert found == expected


def compact_tier(name, keep, compact, **bits):
    return {"path": name, "keep": keep, "keepCompact": compact} | ({"compact": bits} if bits else {})


def forms(run, name):
    """The steps that a tier has whole, compact, and as weights."""
    archives = run.cli("list", run.root / name)
    kinds = (True, True), (True, False), (False, True)
    return [[a["step"] for a in archives if (a["resumable"], a["exact"]) == kind] for kind in kinds]


def check_crcs(root):
    """Each torch.save zip, also in DCP's shards, has the right CRC-32s in its directory and beside its members."""
    zips = []
    for path in root.rglob("*") if root.is_dir() else [root]:
        if path.name == ".metadata":
            for item in pickle.loads(path.read_bytes()).storage_data.values():
                zips.append(path.with_name(item.relative_path).read_bytes()[item.offset : item.offset + item.length])
        elif path.is_file() and path.suffix != ".distcp":
            zips.append(path.read_bytes())
    zips = [data for data in zips if data.startswith(b"PK\3\4")]
    for data in zips:
        opened = zipfile.ZipFile(io.BytesIO(data))
        assert opened.testzip() is None
        for member in opened.infolist():
            crc, _, _, name, extra = struct.unpack_from("<3I2H", data, member.header_offset + 14)
            if member.flag_bits & 8:
                [crc] = struct.unpack_from("<I", data, member.header_offset + 30 + name + extra + member.file_size + 4)
            assert crc == member.CRC
    return len(zips)


def changed(before, after, name=""):
    """The names of the values that differ. Each must be a tensor of the same type, within 3 bits' rounding."""
    if isinstance(before, dict | list):
        assert type(after) is type(before) and len(after) == len(before)
        keys = before if isinstance(before, dict) else range(len(before))
        return {found for key in keys for found in changed(before[key], after[key], f"{name}.{key}".lstrip("."))}
    if not isinstance(before, torch.Tensor):
        assert after == before
        return set()
    torch.testing.assert_close(after, before, rtol=2**-4, atol=1e-38)
    return set() if torch.equal(after, before) else {name}


def mantissa_bits(tensor):
    """The most that any of its values needs."""
    words = tensor.float().view(torch.int32)
    return next(bits for bits in range(24) if not (words % (1 << 23 - bits)).any())
