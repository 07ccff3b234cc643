tool: timm (train.py)
source:
  repository: huggingface/pytorch-image-models
  commit: aa4b5850
  files: [train.py, timm/utils/checkpoint_saver.py, timm/models/_helpers.py]
settings: defaults; the ten best epochs are kept, so none is removed within three saves
directory: output/train/<experiment>/
saves:
  - {step: 8, top1: 41.2}
  - {step: 9, top1: 44.7}
  - {step: 10, top1: 44.1}
start:
  - {write: args.yaml, as: text, text: "model: resnet50\ncheckpoint_hist: 10\nresume: ''\n"}
save:
  - {append: summary.csv}
  - {write: tmp.pth.tar, as: torch, tensors: [state_dict.conv1.weight, optimizer.state.0.momentum_buffer], values: {epoch: "{step}", arch: resnet50, version: 2, metric: "{top1}"}}
  - {remove: last.pth.tar}
  - {rename: tmp.pth.tar, to: last.pth.tar}
  # Both copies are hard links where the file system has them.
  - {copy: last.pth.tar, to: "checkpoint-{step}.pth.tar"}
  - {remove: model_best.pth.tar, only: [0, 1]}
  - {copy: last.pth.tar, to: model_best.pth.tar, only: [0, 1]}
resume:
  finds: {argument: last.pth.tar}
  needs: [last.pth.tar]
