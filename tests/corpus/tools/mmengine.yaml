tool: MMEngine (CheckpointHook)
source:
  package: mmengine==0.10.7
  files: [mmengine/hooks/checkpoint_hook.py, mmengine/runner/runner.py, mmengine/runner/checkpoint.py]
settings: interval=1, by_epoch=True, save_best=auto
directory: work_dirs/<config>/
saves:
  - {step: 1, iter: 7330}
  - {step: 2, iter: 14660}
  - {step: 3, iter: 21990}
start:
  - {write: faster-rcnn_r50_fpn_1x_coco.py, as: text, text: "resume = False\nload_from = None\n"}
save:
  - {append: 20260301_101500/20260301_101500.log}
  - {append: 20260301_101500/vis_data/scalars.json}
  - {write: "epoch_{step}.pth", as: torch, tensors: [state_dict.backbone.conv1.weight, optimizer.state.0.momentum_buffer], values: {meta: {epoch: "{step}", iter: "{iter}"}, message_hub: {runtime_info: {last_ckpt: "{root}/epoch_{step}.pth"}}}}
  - {write: last_checkpoint, as: text, text: "{root}/epoch_{step}.pth"}
  - {remove: "best_coco_bbox_mAP_epoch_{previous[step]}.pth", only: [1]}
  - {write: "best_coco_bbox_mAP_epoch_{step}.pth", as: torch, tensors: [state_dict.backbone.conv1.weight], values: {meta: {epoch: "{step}", iter: "{iter}"}}, only: [0, 1]}
  # After a validation that improves the score, the epoch's checkpoint is written again in place to record the new best.
  - {write: "epoch_{step}.pth", as: torch, tensors: [state_dict.backbone.conv1.weight, optimizer.state.0.momentum_buffer], values: {meta: {epoch: "{step}", iter: "{iter}"}, message_hub: {runtime_info: {last_ckpt: "{root}/epoch_{step}.pth", best_ckpt: "{root}/best_coco_bbox_mAP_epoch_{step}.pth"}}}, only: [0, 1]}
  - {write: last_checkpoint, as: text, text: "{root}/epoch_{step}.pth", only: [0, 1]}
resume:
  finds: {pointer: last_checkpoint}
  needs: [last_checkpoint, "epoch_{step}.pth"]
