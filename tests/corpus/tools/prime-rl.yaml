tool: prime-rl
source:
  repository: PrimeIntellect-ai/prime-rl
  commit: 559b44772
  files: [src/prime_rl/trainer/ckpt.py, src/prime_rl/orchestrator/ckpt.py, src/prime_rl/utils/pathing.py, src/prime_rl/trainer/rl/train.py]
settings: RL with a checkpoint every 50 steps, no rotation, two trainer ranks
directory: <output_dir>/checkpoints/
saves:
  - {step: 50}
  - {step: 100}
  - {step: 150}
save:
  # The orchestrator and the trainer are separate programs, and each writes its half when it reaches the step.
  - {write: "step_{step}/orchestrator/progress.pt.k3v9x2ab.tmp", as: torch, values: {progress: {step: "{step}"}}}
  - {rename: "step_{step}/orchestrator/progress.pt.k3v9x2ab.tmp", to: "step_{step}/orchestrator/progress.pt"}
  - {write: "step_{step}/trainer", as: dcp, tensors: [app.model.model.embed_tokens.weight, app.optimizers.state.model.embed_tokens.weight.exp_avg], values: {app: {progress: {step: "{step}"}}}}
resume:
  finds: {highest: "step_{step}"}
  needs: ["step_{step}/trainer", "step_{step}/orchestrator/progress.pt"]
