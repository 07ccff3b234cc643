tool: Detectron2 (fvcore Checkpointer)
source:
  repository: facebookresearch/detectron2
  commit: 02b5c4e2
  # The saving itself is fvcore/common/checkpoint.py of facebookresearch/fvcore at 3378afe.
  files: [detectron2/engine/defaults.py, detectron2/engine/train_loop.py]
settings: DefaultTrainer, SOLVER.CHECKPOINT_PERIOD=5000, SOLVER.MAX_ITER=15000
directory: output/
saves:
  - {step: 4999}
  - {step: 9999}
  - {step: 14999}
start:
  - {write: config.yaml, as: text, text: "SOLVER:\n  CHECKPOINT_PERIOD: 5000\n  MAX_ITER: 15000\n"}
save:
  - {append: log.txt}
  - {write: "model_{step:07d}.pth", as: torch, tensors: [model.backbone.fpn_lateral2.weight, trainer._trainer.optimizer.state.0.momentum_buffer], values: {iteration: "{step}", trainer: {iteration: "{step}"}}}
  - {write: last_checkpoint, as: text, text: "model_{step:07d}.pth"}
  - {append: metrics.json}
end:
  # From here on a resume reads model_final.pth instead of the numbered file.
  - {write: model_final.pth, as: torch, tensors: [model.backbone.fpn_lateral2.weight, trainer._trainer.optimizer.state.0.momentum_buffer], values: {iteration: "{step}", trainer: {iteration: "{step}"}}}
  - {write: last_checkpoint, as: text, text: model_final.pth}
resume:
  finds: {pointer: last_checkpoint}
  needs: [last_checkpoint, "model_{step:07d}.pth"]
