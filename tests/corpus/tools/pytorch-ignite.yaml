tool: PyTorch-Ignite (Checkpoint with DiskSaver)
source:
  package: pytorch-ignite==0.5.5
  files: [ignite/handlers/checkpoint.py, ignite/engine/engine.py]
settings: defaults (n_saved=1, atomic=True), saving model, optimizer and trainer every 1000 iterations
directory: <dirname>/
saves:
  - {step: 1000, tmp: tmpk3x9q2ab}
  - {step: 2000, tmp: tmp7w_d0mzr}
  - {step: 3000, tmp: tmpf5u1hc8e}
save:
  # The only checkpoint is removed before the new one is begun.
  - {remove: "checkpoint_{previous[step]}.pt"}
  - {write: "{tmp}", as: torch, tensors: [model.fc.weight, optimizer.state.0.exp_avg], values: {trainer: {epoch_length: 500, iteration: "{step}", max_epochs: 20}}}
  - {rename: "{tmp}", to: "checkpoint_{step}.pt"}
resume:
  finds: {argument: "checkpoint_{step}.pt"}
  needs: ["checkpoint_{step}.pt"]
