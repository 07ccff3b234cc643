tool: NeMo with the EMA callback
source:
  repository: NVIDIA/NeMo
  commit: 8cfedd7203
  files: [nemo/utils/exp_manager.py, nemo/utils/callbacks/nemo_model_checkpoint.py, nemo/collections/common/callbacks/ema.py]
# The order of the saves and removals is that of lightning 2.4.0, which writes each .ckpt in the system's temporary directory and moves it here.
settings: exp_manager with ema.enable, resume_if_exists and the default checkpoint callback (save_top_k=3, save_last)
directory: nemo_experiments/<name>/checkpoints/
saves:
  - {step: 500, epoch: 0, loss: "2.3104"}
  - {step: 1000, epoch: 1, loss: "1.9021"}
  - {step: 1500, epoch: 2, loss: "1.7533"}
save:
  - {write: "default--val_loss={loss}-epoch={epoch}-unfinished", as: empty}
  - {write: "default--val_loss={loss}-epoch={epoch}.ckpt", as: torch, tensors: [state_dict.encoder.weight, optimizer_states.0.state.0.exp_avg], values: {global_step: "{step}", epoch: "{epoch}"}}
  - {write: "default--val_loss={loss}-epoch={epoch}-EMA.ckpt", as: torch, tensors: [state_dict.encoder.weight, optimizer_states.0.opt.state.0.exp_avg], values: {global_step: "{step}", epoch: "{epoch}"}}
  - {remove: "default--val_loss={loss}-epoch={epoch}-unfinished"}
  - {write: "default--val_loss={loss}-epoch={epoch}-last-unfinished", as: empty}
  - {write: "default--val_loss={loss}-epoch={epoch}-last.ckpt", as: torch, tensors: [state_dict.encoder.weight, optimizer_states.0.state.0.exp_avg], values: {global_step: "{step}", epoch: "{epoch}"}}
  - {write: "default--val_loss={loss}-epoch={epoch}-last-EMA.ckpt", as: torch, tensors: [state_dict.encoder.weight, optimizer_states.0.opt.state.0.exp_avg], values: {global_step: "{step}", epoch: "{epoch}"}}
  - {remove: "default--val_loss={loss}-epoch={epoch}-last-unfinished"}
  - {write: "default--val_loss={previous[loss]}-epoch={previous[epoch]}-last-unfinished", as: empty, only: [1, 2]}
  - {remove: "default--val_loss={previous[loss]}-epoch={previous[epoch]}-last.ckpt"}
  - {remove: "default--val_loss={previous[loss]}-epoch={previous[epoch]}-last-EMA.ckpt"}
  - {remove: "default--val_loss={previous[loss]}-epoch={previous[epoch]}-last-unfinished"}
end:
  - {write: default.nemo, as: binary}
resume:
  # The tool takes the only *last.ckpt that has no -unfinished marker, and stops with an error if there are two.
  finds: {newest: "default--val_loss={loss}-epoch={epoch}-last.ckpt"}
  needs: ["default--val_loss={loss}-epoch={epoch}-last.ckpt", "default--val_loss={loss}-epoch={epoch}-last-EMA.ckpt"]
