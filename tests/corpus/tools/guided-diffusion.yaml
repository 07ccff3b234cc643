tool: guided-diffusion
source:
  repository: openai/guided-diffusion
  commit: 22e0df8
  files: [guided_diffusion/train_util.py, guided_diffusion/logger.py]
settings: save_interval=10000, ema_rate=0.9999
directory: $OPENAI_LOGDIR/
saves:
  - {step: 0}
  - {step: 10000}
  - {step: 20000}
save:
  - {append: log.txt}
  - {append: progress.csv}
  - {write: "model{step:06d}.pt", as: torch, tensors: [time_embed.0.weight]}
  - {write: "ema_0.9999_{step:06d}.pt", as: torch, tensors: [time_embed.0.weight]}
  - {write: "opt{step:06d}.pt", as: torch, tensors: [state.0.exp_avg]}
resume:
  # The step is taken from the name, and a missing EMA or optimizer file is passed over without a message.
  finds: {argument: "model{step:06d}.pt"}
  needs: ["model{step:06d}.pt", "ema_0.9999_{step:06d}.pt", "opt{step:06d}.pt"]
