tool: Ultralytics YOLO
source:
  package: ultralytics==8.4.190
  files: [ultralytics/engine/trainer.py, ultralytics/utils/torch_utils.py, ultralytics/utils/files.py]
settings: defaults (save_period=-1)
directory: runs/detect/<name>/weights/
saves:
  - {step: 0, updates: 120, best: 0.21}
  - {step: 1, updates: 240, best: 0.34}
  - {step: 2, updates: 360, best: 0.34}
save:
  # The weights are a pickled module under `ema`, not a state dict, and `model` is None.
  - {write: last.pt, as: torch, tensors: [ema.model.0.conv.weight, optimizer.state.0.exp_avg], values: {epoch: "{step}", updates: "{updates}", best_fitness: "{best}", model: null}}
  # This is a second write of the same bytes from memory.
  - {copy: last.pt, to: best.pt, only: [0, 1]}
end:
  # Both files are rewritten in place without the optimizer, after which the tool refuses to resume them.
  - {write: last.pt, as: torch, tensors: [model.model.0.conv.weight], values: {epoch: -1, optimizer: null, ema: null, updates: null}}
  - {write: best.pt, as: torch, tensors: [model.model.0.conv.weight], values: {epoch: -1, optimizer: null, ema: null, updates: null}}
resume:
  finds: {fixed: last.pt}
  needs: [last.pt]
