tool: Stable-Baselines3 CheckpointCallback
source:
  package: stable-baselines3==2.9.2
  files: [stable_baselines3/common/callbacks.py, stable_baselines3/common/save_util.py, stable_baselines3/common/vec_env/vec_normalize.py]
settings: an off-policy algorithm, save_freq=50000, save_replay_buffer=True, save_vecnormalize=True
directory: <save_path>/
saves:
  - {step: 50000}
  - {step: 100000}
  - {step: 150000}
save:
  # The zip holds a JSON member named data and torch.save files for the policy and each optimizer.
  - {write: "rl_model_{step}_steps.zip", as: zip}
  - {write: "rl_model_replay_buffer_{step}_steps.pkl", as: pickle}
  - {write: "rl_model_vecnormalize_{step}_steps.pkl", as: pickle}
resume:
  # The user loads each of the three files with a call of its own.
  finds: {argument: "rl_model_{step}_steps.zip"}
  needs: ["rl_model_{step}_steps.zip", "rl_model_replay_buffer_{step}_steps.pkl", "rl_model_vecnormalize_{step}_steps.pkl"]
