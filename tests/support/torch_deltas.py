"""A check of `milepost.torch` with deltas, which the tests run on CPUs and on a GPU."""

import torch.distributed.checkpoint as dcp

import milepost.torch as mt
from support.states import assert_same, blank, mixed_state, normal

WAYS_TO_SAVE = ["save", "async_save", "dcp.save", "dcp.async_save"]


def check_saves_with_deltas(cli, store, device, way):
    def save(state, name):
        if way.startswith("dcp."):
            result = getattr(dcp, way[4:])(state, storage_writer=mt.StorageWriter(store, name, deltas=True))
        else:
            result = getattr(mt, way)(state, store, name, deltas=True)
        return result.result() if "async" in way else result

    def load(like):
        if not way.startswith("dcp."):
            return mt.load(store)
        dcp.load(found := blank(like), storage_reader=mt.StorageReader(store))
        return found

    state = mixed_state(device) | {"frozen": normal(700, 900, seed=5, device=device).bfloat16(), "step": 0}
    for step in range(1, 4):
        if step == 2:
            state["master"]["up"] += normal(640, 512, seed=9, device=device) / 200
            state["model"]["up"].copy_(state["master"]["up"])
        save(state := state | {"step": step}, f"step-{step}")
        assert_same(load(state), state)
        methods = {row["method"]: row for row in cli("inspect", store)["methods"]}
        assert ("difference" in methods) == (step == 2) and ("unchanged" in methods) == (step > 1), (step, methods)
    assert sum(row["storedBytes"] for row in methods.values()) < 20_000
