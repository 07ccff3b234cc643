tool: nanoGPT
source:
  repository: karpathy/nanoGPT
  commit: 3adf61e1
  files: [train.py]
settings: the defaults (eval_interval=2000, always_save_checkpoint, compile)
directory: out/
saves:
  - {step: 2000}
  - {step: 4000}
  - {step: 6000}
save:
  - {write: ckpt.pt, as: torch, tensors: [model._orig_mod.transformer.wte.weight, optimizer.state.0.exp_avg], values: {iter_num: "{step}", config: {out_dir: out, eval_interval: 2000}}}
resume:
  finds: {fixed: ckpt.pt}
  needs: [ckpt.pt]
