"""What the real frameworks save twice is stored once, and comes back exactly."""

import pytest

from support.files import snapshot
from support.trainer_server import train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]
PARAMETERS = 769 * 1001 + 1002 * 511 + 512 * 1024
# How often each saves the bf16 weights.
COPIES = {"masters_of_zero_2": 2, "masters_of_zero_3": 1, "masters_of_megatron": 1}


@pytest.mark.parametrize("name", COPIES)
def test_masters_are_residuals_and_further_copies_are_duplicates(cli, tmp_path, trainers, name):
    request = {"directory": str(tmp_path / "run"), "policy": None, "report": None, "steps": 2}
    train(trainers, name, 2, request)
    [checkpoint] = (tmp_path / "run").iterdir()

    cli("archive", checkpoint, tmp_path / "store")
    cli("restore", tmp_path / "store", tmp_path / "out")
    assert snapshot(tmp_path / "out" / checkpoint.name) == snapshot(checkpoint)

    inspected = cli("inspect", tmp_path / "store")
    components = {(row["component"], row["dtype"]): row["originalBytes"] for row in inspected["components"]}
    assert components["weights", "bfloat16"] == pytest.approx(2 * PARAMETERS * COPIES[name], rel=0.001)
    for component in ("master weights", "first moment", "second moment"):
        assert components[component, "float32"] == pytest.approx(4 * PARAMETERS, rel=0.001)
    methods = {row["method"]: row["originalBytes"] for row in inspected["methods"]}
    # The biases are too small to be looked for.
    assert methods.get("residual", 0) == pytest.approx(4 * PARAMETERS, rel=0.01)
    assert methods.get("duplicate", 0) == pytest.approx(2 * PARAMETERS * (COPIES[name] - 1), rel=0.01)
