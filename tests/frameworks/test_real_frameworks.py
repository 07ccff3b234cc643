"""Each framework trains, is killed in a save, loses its directory and is rolled back, and resumes by itself."""

import importlib.util
import json
import shutil
from typing import NamedTuple

import pytest

from support import trainer_server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]


class Case(NamedTuple):
    layout: str
    ranks: int
    die_at: str
    """A file of the save of step 6."""
    has_metrics: bool = False


CASES = {
    "plain_trainer": Case("huggingface", 1, r"checkpoint-6/trainer_state"),
    "trainer_with_deepspeed": Case("huggingface", 2, r"checkpoint-6/.*rank_1_mp_rank_00_optim"),
    "trainer_with_fsdp": Case("huggingface", 2, r"checkpoint-6/optimizer_0/\.metadata"),
    "with_accelerate": Case("accelerate", 1, r"checkpoint_6/custom_checkpoint_0"),
    "with_lightning": Case("lightning", 1, r"epoch=2", has_metrics=True),
    "lightning_with_a_link": Case("lightning", 1, r"epoch=2", has_metrics=True),
    "lightning_with_shards": Case("lightning", 2, r"epoch=2\.ckpt/meta\.pt", has_metrics=True),
    "with_deepspeed": Case("deepspeed", 2, r"global_step6/.*rank_1_mp_rank_00_optim"),
    "with_dcp": Case("dcp", 2, r"step-6/\.metadata$"),
    "with_megatron": Case("megatron", 2, r"iter_0000006/metadata\.json"),
    "with_orbax": Case("orbax", 1, r"/6$", has_metrics=True),
}


@pytest.mark.parametrize("name", CASES)
def test_a_framework_resumes_by_itself_from_the_right_checkpoint(cli, run, trainers, name):
    case, source, report = CASES[name], run.root / "checkpoints", run.root / "report"
    if case.layout == "orbax" and not importlib.util.find_spec("orbax"):
        pytest.skip("needs the extra dev-orbax")

    def train(steps, die_at=None):
        """Returns the step that it started from, and a digest of the weights at each step."""
        request = {"directory": str(source), "policy": str(run.file), "report": str(report), "steps": steps}
        trainer_server.train(trainers, name, case.ranks, request | {"die_at": die_at})
        facts = {key: value for line in report.read_text().splitlines() for key, value in json.loads(line).items()}
        report.unlink()
        return facts.pop("started"), facts

    best = {"last": 1, "best": {"metric": "eval_loss", "mode": "min"}}
    tiers = {"everything": None, **({"best": best} if case.has_metrics else {})}
    run.policy(keep={"last": 2 if case.layout == "accelerate" else 1}, source={"path": source.name}, **tiers)
    assert run("resume")["step"] is None
    started, first = train(6, case.die_at)
    run.sync()
    assert (started, run("plan")["layout"], set(run.steps("everything"))) == (0, case.layout, {2, 4})

    assert run("resume")["step"] == 4
    started, second = train(8)
    assert (started, second["6"]) == (4, first["6"])
    assert run.sync()["warnings"] == []
    archives = cli("list", run.root / "everything")
    assert {(a["step"], a["timeline"], a["layout"]) for a in archives} == {(n, 1, case.layout) for n in (2, 4, 6, 8)}
    if case.has_metrics:
        assert set(run.steps("best")) == {4, 8}  # Step 6 has NaN.

    shutil.rmtree(source)
    assert run("resume")["step"] == 8
    if case.layout == "lightning":
        assert (source / "epoch=1.ckpt").exists()  # its own best
    assert train(10)[0] == 8

    assert run("rollback", "--step=2")["step"] == 2
    started, again = train(4)
    assert (started, again["4"]) == (2, first["4"])
    run.sync()
    assert run("resume")["step"] == 4 and cli("list", run.root / "everything")[-1]["timeline"] == 2
