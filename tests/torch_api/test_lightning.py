import pickle

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import milepost.torch as mt
from milepost.errors import Unavailable
from milepost.torch.lightning import CheckpointIO
from support.states import assert_same, normal

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(40, 40)

    def on_train_start(self):
        self.started_from = self.global_step

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(directory, epochs, plugin=None, resume_from=None, starts_from=0):
    """The run is deterministic, so its weights alone would not show that it began again from zero."""
    saves = ModelCheckpoint(directory / "raw", save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, plugins=plugin, callbacks=[saves], **quiet)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(normal(8, 40), 4), ckpt_path=resume_from)
    assert model.started_from == starts_from
    return model.state_dict()


@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_trainer_saves_prunes_and_resumes(cli, tmp_path, asynchronous):
    store = tmp_path / "store"
    plugin = CheckpointIO(store, asynchronous=asynchronous)
    fit(tmp_path, 3, plugin, mt.latest(store))
    assert cli.names(store) == ["epoch=2-step=6.ckpt", "last.ckpt"]
    assert all(stub.stat().st_size < 300 for stub in (tmp_path / "raw").iterdir())
    resumed = fit(tmp_path, 5, pickle.loads(pickle.dumps(plugin)), "last", starts_from=6)
    assert cli.names(store) == ["epoch=4-step=10.ckpt", "last.ckpt"]
    assert_same(resumed, fit(tmp_path / "straight", 5))
    on_a_new_volume = fit(tmp_path / "new", 6, CheckpointIO(store), mt.latest(store), starts_from=10)
    assert_same(on_a_new_volume, fit(tmp_path / "longer", 6))


def test_checkpoints_with_one_name_are_told_apart_as_their_files_would_be(cli, tmp_path):
    class Scored(Model):
        def training_step(self, batch):
            self.log("score", [5.0, 1.0, 3.0, 4.0, 2.0][self.global_step])
            return super().training_step(batch)

    each_step = {"filename": "best", "every_n_train_steps": 1}
    best = ModelCheckpoint(tmp_path / "best", monitor="score", save_top_k=3, **each_step)
    recent = ModelCheckpoint(tmp_path / "recent", save_weights_only=True, **each_step)
    quiet, plugin = {"logger": False, "enable_progress_bar": False}, CheckpointIO(tmp_path / "store")
    trainer = lightning.Trainer(accelerator="cpu", max_steps=5, plugins=plugin, callbacks=[recent, best], **quiet)
    trainer.fit(Scored(), torch.utils.data.DataLoader(normal(20, 40), 4))
    loaded = plugin.load_checkpoint(best.best_model_path)
    assert loaded["global_step"] == 2 and "optimizer_states" in loaded
    assert [archive["timeline"] for archive in cli("list", tmp_path / "store")] == [1] * 4


def test_a_run_goes_on_from_an_ordinary_checkpoint(tmp_path):
    fit(tmp_path, 1)
    fit(tmp_path / "next", 2, CheckpointIO(tmp_path / "store"), tmp_path / "raw/epoch=0-step=2.ckpt", starts_from=2)
    assert mt.load(tmp_path / "store")["global_step"] == 4
    fit(tmp_path / "other", 3, plugin := CheckpointIO(tmp_path / "store"))
    assert plugin.load_checkpoint(tmp_path / "raw/epoch=0-step=2.ckpt")["global_step"] == 2


def test_nothing_is_deleted_for_a_save_that_failed(cli, tmp_path, gate, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plugin = CheckpointIO(tmp_path)
    gate.opened.set()
    plugin.save_checkpoint({"weight": normal(5000)}, "run/step=1.ckpt")
    plugin.teardown()
    gate.error = Unavailable("the disk is full")
    plugin.save_checkpoint({"weight": normal(5000)}, "run/step=2.ckpt")
    plugin.remove_checkpoint("run/step=1.ckpt")
    with pytest.raises(Unavailable, match="the disk is full"):
        plugin.teardown()
    assert cli.names(tmp_path) == ["step=1.ckpt"]
