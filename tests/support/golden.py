import json
import shutil

from support.files import snapshot
from support.rig import REPOSITORY

STORES = sorted(marker.parent for marker in (REPOSITORY / "tests/golden").glob("v*/*/milepost-store.json"))


def name(store):
    return f"{store.parent.name}/{store.name}"


def check_restores(cli, store, tmp_path, device):
    copy = shutil.copytree(store, tmp_path / "store")
    [listed] = cli("list", copy)
    assert (listed["name"], listed["step"], listed["pinned"]) == ("step-50", 50, True)
    assert f"{listed['device']}-{listed['algorithm']}" == store.name
    assert listed["resumable"] != store.parent.name.endswith("weights")
    assert listed["exact"] != store.parent.name.endswith("compact")
    cli("restore", copy, tmp_path / "out", "--step=50", "--device", device)
    assert snapshot(tmp_path / "out/step-50") == json.loads((store.parent / "expected.json").read_text())
