tool: Meta Lingua
source:
  repository: facebookresearch/lingua
  commit: 437d680
  files: [lingua/checkpoint.py, apps/main/train.py]
settings: checkpoint.dump.every=1000, no rotation and no evaluation (the defaults), two ranks
directory: <dump_dir>/checkpoints/
saves:
  - {step: 1000}
  - {step: 2000}
  - {step: 3000}
save:
  - {write: "{step:010d}", as: dcp, tensors: [model.tok_embeddings.weight, optim.state.tok_embeddings.weight.exp_avg]}
  - {write: "{step:010d}/params.json", as: json, values: {steps: 60000, checkpoint: {path: "{root}", dump: {every: 1000, keep: 0}}}}
  - {write: "{step:010d}/train_state_{rank:05d}.json", as: json, values: {step: "{step}", acc_step: 0, scheduler: {last_epoch: "{step}"}}}
resume:
  # Each rank takes the highest directory that has its own train state.
  finds: {highest: "{step:010d}/train_state_00000.json"}
  needs: ["{step:010d}/.metadata", "{step:010d}/__{rank}_0.distcp", "{step:010d}/train_state_{rank:05d}.json"]
