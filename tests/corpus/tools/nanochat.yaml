tool: nanochat
source:
  repository: karpathy/nanochat
  commit: 92d63d4
  files: [nanochat/checkpoint_manager.py, scripts/base_train.py]
settings: base_train with --save-every=250, two ranks
directory: base_checkpoints/<model tag>/
saves:
  - {step: 250, bpb: 1.21}
  - {step: 500, bpb: 1.08}
  - {step: 750, bpb: 1.02}
save:
  - {write: "model_{step:06d}.pt", as: torch, tensors: [transformer.wte.weight]}
  - {write: "meta_{step:06d}.json", as: json, values: {step: "{step}", val_bpb: "{bpb}"}}
  - {write: "optim_{step:06d}_rank{rank}.pt", as: torch, tensors: [state.0.exp_avg]}
resume:
  # Training takes the step as --resume-from-step; only the loaders for inference and fine-tuning look for the highest.
  finds: {argument: "model_{step:06d}.pt"}
  needs: ["model_{step:06d}.pt", "meta_{step:06d}.json", "optim_{step:06d}_rank{rank}.pt"]
