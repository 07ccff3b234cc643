tool: DINOv2
source:
  repository: facebookresearch/dinov2
  commit: b8931f7
  files: [dinov2/train/train.py, dinov2/fsdp/__init__.py, dinov2/utils/config.py, dinov2/configs/ssl_default_config.yaml]
settings: default periods, two ranks; the last three saves are kept, so none is removed within three saves
directory: <output-dir>/
saves:
  - {step: 7499}
  - {step: 11249}
  - {step: 14999}
start:
  - {write: config.yaml, as: text, text: "train:\n  OFFICIAL_EPOCH_LENGTH: 1250\nevaluation:\n  eval_period_iterations: 12500\n"}
save:
  - {append: logs/log.txt}
  - {append: training_metrics.json}
  - {write: eval/training_12499/teacher_checkpoint.pth, as: torch, tensors: [teacher.backbone.cls_token], only: [2]}
  - {write: "model_{step:07d}.rank_{rank}.pth", as: torch, tensors: [model.student.backbone._flat_param, optimizer.state.0.exp_avg], values: {iteration: "{step}"}}
  - {write: "last_checkpoint.rank_{rank}", as: text, text: "model_{step:07d}.rank_{rank}.pth"}
end:
  # From here on a resume reads the model_final files instead of the numbered ones.
  - {write: "model_final.rank_{rank}.pth", as: torch, tensors: [model.student.backbone._flat_param, optimizer.state.0.exp_avg], values: {iteration: "{step}"}}
  - {write: "last_checkpoint.rank_{rank}", as: text, text: "model_final.rank_{rank}.pth"}
resume:
  # Each rank follows its own pointer.
  finds: {pointer: last_checkpoint.rank_0}
  needs: ["last_checkpoint.rank_{rank}", "model_{step:07d}.rank_{rank}.pth"]
