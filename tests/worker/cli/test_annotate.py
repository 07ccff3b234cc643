import shutil


def test_supplied_metrics_decide_the_best_and_outlive_the_tier_that_they_were_given_to(run):
    best = {"best": {"metric": "mmlu", "mode": "max"}}
    run.policy(fast=None, slow=None)
    run.save(1, 2, 3, 4)
    run.sync()
    for step, value in ((1, "0.9"), (2, "0.7"), (3, "0.5"), (1, "NaN")):
        run.cli("annotate", run.root / "fast", f"--step={step}", f"--metric=mmlu={value}", "--metric=n=1")
    assert [archive["metrics"] for archive in run.cli("list", run.root / "fast")][:2] == [
        {"n": 1},
        {"mmlu": 0.7, "n": 1},
    ]
    run.policy(fast={"last": 1}, slow=best)
    run.sync()
    assert run.steps("slow") == [2, 4]
    shutil.rmtree(run.root / "fast")
    run.policy(slow=best)
    assert run.reasons(2, "slow") == ["best mmlu (0.7)"]


def test_a_checkpoint_waits_for_its_score(run):
    def rules(**wait):
        return {"last": 1, "best": {"metric": "mmlu", "mode": "max", **wait}}

    run.policy({"last": 1}, fast=rules())
    run.save(1, 2)
    run.sync()
    run.cli("annotate", run.root / "fast", "--step=2", "--metric=mmlu=0.3")
    run.save(3, 4, 5)
    run.sync()
    assert run.steps("fast") == [2, 3, 4, 5] and run.reasons(3, "fast") == ["waits up to 24h for its mmlu"]
    run.cli("annotate", run.root / "fast", "--step=3", "--metric=mmlu=0.4")
    run.sync()
    assert run.steps("fast") == [3, 4, 5]
    run.policy({"last": 1}, fast=rules(wait="0s"))
    run.sync()
    assert run.steps("fast") == [3, 5]


def test_a_metric_that_is_not_a_name_and_a_number_is_refused(run):
    for wrong in ("mmlu", "=1", "mmlu=", "mmlu=0,5"):
        run.cli.attempt("annotate", run.root / "fast", f"--metric={wrong}").fails_with("such as eval_loss=1.25", code=2)
