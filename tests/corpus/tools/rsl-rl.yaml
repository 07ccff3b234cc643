tool: RSL-RL
source:
  package: rsl-rl-lib==6.1.0
  files: [rsl_rl/runners/on_policy_runner.py, rsl_rl/algorithms/ppo.py, rsl_rl/utils/logger.py]
settings: PPO, save_interval=50, 150 iterations
directory: <log_dir>/
saves:
  - {step: 0}
  - {step: 50}
  - {step: 100}
start:
  - {write: git/rsl_rl.diff, as: text, text: "--- git diff ---\n"}
save:
  - {append: events.out.tfevents.1772360100.host.4242.0}
  - {write: "model_{step}.pt", as: torch, tensors: [actor_state_dict.mlp.0.weight, optimizer_state_dict.state.0.exp_avg], values: {iter: "{step}", infos: null}}
end:
  - {write: model_149.pt, as: torch, tensors: [actor_state_dict.mlp.0.weight, optimizer_state_dict.state.0.exp_avg], values: {iter: 149, infos: null}}
resume:
  finds: {argument: "model_{step}.pt"}
  needs: ["model_{step}.pt"]
