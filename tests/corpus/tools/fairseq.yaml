tool: fairseq
source:
  repository: facebookresearch/fairseq
  commit: 3d262bb2
  files: [fairseq/checkpoint_utils.py, fairseq/trainer.py]
settings: the defaults (a save after each epoch, with validation)
directory: checkpoints/
saves:
  - {step: 1100, epoch: 1, next: 2, loss: 6.1}
  - {step: 2200, epoch: 2, next: 3, loss: 5.2}
  - {step: 3300, epoch: 3, next: 4, loss: 5.3}
save:
  - {write: "checkpoint{epoch}.pt.tmp", as: torch, tensors: [model.encoder.embed_tokens.weight, last_optimizer_state.state.0.exp_avg], values: {optimizer_history: [{num_updates: "{step}"}], extra_state: {train_iterator: {epoch: "{next}", iterations_in_epoch: 0}, val_loss: "{loss}"}}}
  - {rename: "checkpoint{epoch}.pt.tmp", to: "checkpoint{epoch}.pt"}
  - {copy: "checkpoint{epoch}.pt", to: checkpoint_best.pt, only: [0, 1]}
  - {copy: "checkpoint{epoch}.pt", to: checkpoint_last.pt}
resume:
  finds: {fixed: checkpoint_last.pt}
  needs: [checkpoint_last.pt]
