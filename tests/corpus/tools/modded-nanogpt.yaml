tool: modded-nanogpt
source:
  repository: KellerJordan/modded-nanogpt
  commit: 50395ee8
  files: [train_gpt2.py]
# The later train_gpt.py writes a file of the same name, but only at the last step.
settings: the version of December 2024, save_every=125
directory: logs/<run id>/
saves:
  - {step: 0}
  - {step: 125}
  - {step: 250}
save:
  - {write: "state_step{step:06d}.pt", as: torch, tensors: [model._orig_mod.lm_head.weight, optimizers.0.state.0.exp_avg], values: {step: "{step}"}}
resume:
  # The script has no resume, so a user loads this file with their own code.
  finds: {argument: "state_step{step:06d}.pt"}
  needs: ["state_step{step:06d}.pt"]
