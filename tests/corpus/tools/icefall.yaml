tool: icefall (Zipformer recipe)
source:
  repository: k2-fsa/icefall
  commit: 36e0420c7
  files: [icefall/checkpoint.py, egs/librispeech/ASR/zipformer/train.py]
settings: --save-every-n 4000 --keep-last-k 30, resumed with --start-epoch
directory: zipformer/exp/
saves:
  - {step: 1, batches: 4130, periodic: 4000}
  - {step: 2, batches: 8260, periodic: 8000}
  - {step: 3, batches: 12390, periodic: 12000}
save:
  - {append: log/log-train-2026-03-01-10-15-00}
  # This second series is numbered by batch, is whole too, and is resumed with --start-batch.
  - {write: "checkpoint-{periodic}.pt", as: torch, tensors: [model.encoder_embed.conv.0.weight, optimizer.state.0.exp_avg_sq], values: {cur_epoch: "{step}", batch_idx_train: "{periodic}"}}
  - {write: "epoch-{step}.pt", as: torch, tensors: [model.encoder_embed.conv.0.weight, optimizer.state.0.exp_avg_sq], values: {cur_epoch: "{step}", batch_idx_train: "{batches}"}}
  - {copy: "epoch-{step}.pt", to: best-train-loss.pt}
  - {copy: "epoch-{step}.pt", to: best-valid-loss.pt, only: [0, 1]}
resume:
  # The user passes the number of the next epoch, not the path.
  finds: {argument: "epoch-{step}.pt"}
  needs: ["epoch-{step}.pt"]
