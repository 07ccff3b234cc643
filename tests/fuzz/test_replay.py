"""The fuzz targets without atheris: the seeds, seeded mutations of them, and every input that once failed."""

import os
import random

import pytest

from fuzz.targets import HERE, RECORDS, TARGETS
from milepost.format.records import read_record
from support import forged

MUTATIONS = int(os.environ.get("MILEPOST_MUTATIONS", 60))
FINDINGS = sorted(HERE.glob("findings/*/*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_their_mutations(name, tmp_path):
    seeds, generator = [path.read_bytes() for path in sorted((HERE / "seeds" / name).iterdir())], random.Random(name)
    for data in seeds:
        TARGETS[name].run(data, tmp_path / "work")
    for _ in range(MUTATIONS):
        data = generator.choice(seeds)
        for _ in range(generator.choice([1, 1, 2, 3])):
            data = TARGETS[name].mutate(data, generator)
        (tmp_path / "input").write_bytes(data)  # to be added to findings/, if it fails
        TARGETS[name].run(data, tmp_path / "work")


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_inputs_that_once_failed(path, tmp_path):
    TARGETS[path.parent.name].run(path.read_bytes(), tmp_path / "work")


@pytest.mark.parametrize(
    "seed",
    [
        *("safetensors/plain", "torch_zip/plain", "torch_pickle/plain", "torch_pickle/views", "npz/plain"),
        *("dcp_metadata/zips", "dcp_shard/safetensors"),
    ],
)
def test_seeds_get_past_the_checks_to_the_tensors(seed, tmp_path):
    TARGETS[seed.partition("/")[0]].call((HERE / "seeds" / seed).read_bytes(), tmp_path)
    assert b'"data_offsets"' in (tmp_path / "out/model.safetensors").read_bytes()


@pytest.mark.parametrize("name", RECORDS)
def test_each_record_has_a_seed_that_it_accepts(name):
    assert not read_record(RECORDS[name], forged.seal((HERE / "seeds/records" / name).read_bytes()), name).model_extra
