"""Deleting an archive while other processes work on the same checkpoint."""

import pytest

from milepost.cli.options import open_catalog
from milepost.errors import Conflict
from milepost.repository import deletion, gc
from support.files import save_weights


def test_a_paused_deletion_does_not_put_back_a_manifest_whose_data_is_gone(cli, tmp_path, monkeypatch):
    path, store = save_weights(tmp_path / "step-1.safetensors"), tmp_path / "store"
    id_, catalog = cli("archive", path, store)["id"], open_catalog(str(store))
    old, delete = catalog.manifest(id_), catalog.store.delete

    def after_a_pause(keys):
        monkeypatch.setattr(catalog.store, "delete", delete)
        cli("delete", store, "--step=1")
        cli("archive", path, store)
        cli("pin", store)
        delete(keys)

    monkeypatch.setattr(catalog.store, "delete", after_a_pause)
    with pytest.raises(Conflict, match="pinned or opened just now"):
        deletion.delete(catalog, id_, old)
    gc.collect(catalog)
    assert [result["ok"] for result in cli("verify", store)] == [True] and cli("list", store)[0]["pinned"]
