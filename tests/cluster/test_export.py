"""A CheckpointRestore that exports."""

import json

import pytest

from support.exports import CONFIG, bits, exported, llama, save_zero_3

pytestmark = [pytest.mark.cluster, pytest.mark.long]


def test_a_restore_exports_the_best_of_zero_3s_checkpoints(team, cli, tmp_path):
    stores, models, base = (team.claim(name) for name in ("stores", "models", "base"))
    (base / "config.json").write_text(json.dumps(CONFIG))
    for step, loss in enumerate((3, 1, 2), 1):
        save_zero_3(tmp_path / f"step-{step}", llama(step), ranks=2)
        cli("archive", tmp_path / f"step-{step}", stores / "run", "--force")
        cli("annotate", stores / "run", f"--metric=loss={loss}")
    for path in stores.rglob("*"):
        path.chmod(0o777)
    team.policy(tiers=[{"name": "only", "claimName": "stores", "path": "run"}], worker={"gpus": 0})

    export = {"dtype": "bfloat16", "config": {"claimName": "base"}, "averageLast": 2}
    team.restore("best", checkpoint={"best": "loss"}, export=export, target={"claimName": "models", "path": "a/best"})
    team.restore("plain", export={}, target={"claimName": "models", "path": "plain"})
    team.restore("wrong", export={"rename": ["nothing=x"]}, target={"claimName": "models", "path": "wrong"})
    for name in ("best", "plain"):
        team.wait(f"checkpointrestore/{name}")
    mean = {name: ((llama(1)[name].double() + tensor) / 2).bfloat16() for name, tensor in llama(2).items()}
    assert bits(exported(models / "a/best")) == bits(mean) and bits(exported(models / "plain")) == bits(llama(3))
    assert json.loads((models / "a/best/config.json").read_text()) == CONFIG | {"dtype": "bfloat16"}
    status = team.get("checkpointrestore/best")["status"]
    assert (status["checkpoint"]["step"], status["path"], status["tier"]) == (2, "a/best", "only")
    team.event("WorkerWarning", "has no config.json")
    team.wait("checkpointrestore/wrong", "Stalled")
    assert sorted(path.name for path in models.iterdir()) == ["a", "plain"]
    outside = {"config": {"claimName": "base", "path": "../x"}}
    assert team.restore("outside", export=outside, target={"claimName": "models"}).returncode
