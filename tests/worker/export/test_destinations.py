"""`milepost export` finishes or leaves nothing, in a directory and in a bucket, and takes the first good copy."""

import errno
import fcntl
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load, save_file

from milepost.archive.read.target import Medium, medium_of
from milepost.errors import Unavailable
from milepost.stores import open_store, parse_location
from support.clouds import on_servers
from support.exports import CONFIG, bits, exported, llama, save_zero_3
from support.files import flip_bit, packs, snapshot
from support.optimizers import tier
from support.states import normal

pytestmark = pytest.mark.slow
SHARDED = "--max-shard-size=1kB"


@pytest.fixture
def archived(cli, tmp_path, monkeypatch):
    """Two steps in `store`, of which the second has a value that float16 cannot hold, in its last shard."""
    monkeypatch.chdir(tmp_path)
    for step in (1, 2):
        (path := tmp_path / f"step-{step}/additional_chat_templates").mkdir(parents=True)
        (path / "tools.jinja").write_text("{{ tools }}")
        save_file(llama(step) | {"z": torch.tensor(1e9 ** (step - 1))}, path.with_name("model.safetensors"))
        path.with_name("config.json").write_text(json.dumps(CONFIG))
        cli("archive", path.parent, "store")
    return llama(1) | {"z": torch.tensor(1.0)}


def test_a_directory_gets_all_or_nothing_and_is_never_overwritten(cli, tmp_path, archived):
    before, out = set(os.listdir()), tmp_path / "out"
    cli.attempt("export", "store", "out", SHARDED, "--dtype=float16").fails_with("too large")
    assert set(os.listdir()) == before
    out.mkdir(0o750)
    inode = out.stat().st_ino
    assert not cli("export", "store", "out", SHARDED, "--step=1")["alreadyThere"]
    assert (
        bits(exported(out)) == bits(archived) and out.stat().st_ino == inode and set(os.listdir()) == {*before, "out"}
    )
    first = snapshot(out)
    assert cli("export", "store", "out", SHARDED, "--step=1")["alreadyThere"]
    cli.attempt("export", "store", "out", SHARDED).fails_with("which is not of this export")
    cli.attempt("export", "store", "step-1").fails_with("new or empty directory")
    cli.attempt("export", "store", "out/config.json").fails_with("is not a directory")
    assert snapshot(out) == first
    (out / "config.json").unlink()  # as if it had been killed between two renames
    assert not cli("export", "store", "out", SHARDED, "--step=1")["alreadyThere"] and (out / "config.json").exists()


@on_servers(long=("gcs", "azure"))
def test_a_bucket_gets_all_or_nothing_with_the_configuration_last(cli, archived, cloud, monkeypatch):
    store, url, sent = open_store(parse_location(cloud.url("a"))), cloud.url("a/model"), []
    cli.attempt("export", "store", url, SHARDED, "--dtype=float16").fails_with("too large")
    cli.attempt("export", "store", cloud.url()).fails_with("a prefix of its own", code=2)
    send = type(store).send

    def failing(self, upload):
        if upload.key.endswith("index.json"):
            raise Unavailable("the network is down")
        send(self, upload)

    monkeypatch.setattr(type(store), "send", failing)
    cli.attempt("export", "store", url, SHARDED).fails_with("the network is down")
    assert store.list("model") == []
    monkeypatch.setattr(type(store), "send", lambda self, upload: (send(self, upload), sent.append(upload.key)))
    files = cli("export", "store", url, SHARDED, "--step=1")["files"]
    assert sent[-2:] == ["model/model.safetensors.index.json", "model/config.json"]
    assert [found.key for found in store.list("model")] == sorted(f"model/{name}" for name in files)
    shards = [load(store.get(f"model/{name}")) for name in files if name.endswith(".safetensors")]
    assert len(shards) > 2 and bits({name: t for shard in shards for name, t in shard.items()}) == bits(archived)
    cli.attempt("export", "store", url, SHARDED).fails_with("which is not of this export")
    store.delete(lost := sent[-3:])
    sent.clear()
    cli("export", "store", url, SHARDED, "--step=1")
    assert sent == lost


@pytest.mark.parametrize("is_refused", [False, True])
def test_long_tensors_are_written_past_the_page_cache_if_the_disk_allows(cli, tmp_path, monkeypatch, is_refused):
    if medium_of(tmp_path) != Medium.LOCAL_DISK:
        pytest.skip("needs ext4 or XFS")
    state = {"a.weight": normal(1_300_001), "b.weight": normal(3), "c.weight": normal(1100, 1001).t()}
    torch.save(state, tmp_path / "step-1.pt")
    cli("archive", tmp_path / "step-1.pt", tmp_path / "store")
    direct, pwritev = [], os.pwritev

    def write(descriptor, pieces, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            direct.append(len(pieces[0]))
            if is_refused:
                raise OSError(errno.EINVAL, "Invalid argument")
        return pwritev(descriptor, pieces, offset)

    monkeypatch.setattr(os, "pwritev", write)
    size = cli("export", tmp_path / "store", tmp_path / "out")["exportedBytes"]
    assert bits(exported(tmp_path / "out")) == bits(state) and sum(direct) > 0.99 * size


def test_a_full_disk_is_left_as_it_was(cli, tmp_path, small_disk):
    save_file({"a.weight": normal(2_000_000)}, tmp_path / "step-1.safetensors")
    cli("archive", tmp_path / "step-1.safetensors", tmp_path / "store")
    cli.attempt("export", tmp_path / "store", disk := small_disk("disk", "4m")).fails_with("No space left")
    assert os.listdir(disk) == []


def test_each_form_of_a_policys_checkpoint_exports_and_damage_is_passed_over(cli, run):
    compact = tier("compact", {"last": 1}) | {"keepCompact": {"last": 3}}
    rounded = tier("rounded", {"last": 1}) | {"keepCompact": {"last": 3}, "compact": {"masterBits": 10}}
    run.policy(near=None, weights=tier("weights", {"last": 1}, {"last": 3}), compact=compact, rounded=rounded)
    for step in (1, 2):
        save_zero_3(staged := run.root / "staged", llama(step) | {"large.weight": normal(400_000, seed=step)}, ranks=2)
        (staged / "global_step1").rename(run.source / f"global_step{step}")
        run.sync()
    expected = bits(llama(1) | {"large.weight": normal(400_000, seed=1)})
    for name in ("near", "weights", "compact", "rounded"):
        result = cli("export", "-f", run.file, "--tier", name, "--step=1", run.root / f"from-{name}")
        assert (bits(exported(run.root / f"from-{name}")) == expected) == result["exact"]
        assert result["exact"] or "compact, not exact" in result["warnings"][-1]
        assert result["exact"] or name == "rounded"
    for pack in packs(run.root / "near"):
        flip_bit(pack, 100)
    result = cli("export", "-f", run.file, run.root / "latest")
    assert (result["step"], result["tier"]) == (2, "weights") and "is damaged" in result["warnings"][0]


def test_neither_it_nor_reading_from_python_needs_torch(archived):
    script = """
import sys
sys.modules.update(torch=None, safetensors=None, transformers=None)
import milepost.numpy
from milepost.cli import milepost as command
with milepost.numpy.open("store") as checkpoint:
    print(float(checkpoint["z"][...]))
command(["export", "store", "out", "--dtype=bf16"])
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert printed.startswith("1000000000.0\nexported step-2/model.safetensors")
