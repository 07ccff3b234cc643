tool: torchvision references (classification)
source:
  repository: pytorch/vision
  commit: 02b4d42
  files: [references/classification/train.py]
settings: defaults
directory: <output-dir>/
saves:
  - {step: 8}
  - {step: 9}
  - {step: 10}
save:
  - {write: "model_{step}.pth", as: torch, tensors: [model.conv1.weight, optimizer.state.0.momentum_buffer], values: {epoch: "{step}"}}
  - {write: checkpoint.pth, as: torch, tensors: [model.conv1.weight, optimizer.state.0.momentum_buffer], values: {epoch: "{step}"}}
resume:
  # Either file is a whole checkpoint and can be passed.
  finds: {argument: checkpoint.pth}
  needs: [checkpoint.pth]
