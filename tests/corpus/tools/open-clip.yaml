tool: OpenCLIP
source:
  repository: mlfoundations/open_clip
  commit: 89fb801
  files: [src/open_clip_train/main.py, src/open_clip_train/train.py, src/open_clip/task/checkpoint.py]
settings: --save-frequency 1 --resume latest, with validation data, without --save-most-recent or FSDP
directory: logs/<name>/checkpoints/
saves:
  - {step: 9, global_step: 27000}
  - {step: 10, global_step: 30000}
  - {step: 11, global_step: 33000}
save:
  - {append: results.jsonl}
  - {write: "epoch_{step}.pt", as: torch, tensors: [state_dict.visual.conv1.weight, optimizer.state.0.exp_avg], values: {epoch: "{step}", name: vit-b-32, global_step: "{global_step}"}}
resume:
  # Every *.pt in the directory takes part, sorted by name with numbers compared as numbers.
  finds: {highest: "epoch_{step}.pt"}
  needs: ["epoch_{step}.pt"]
