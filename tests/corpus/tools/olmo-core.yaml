tool: OLMo-core
source:
  repository: allenai/OLMo-core
  commit: fa6c5014c
  files: [src/olmo_core/train/checkpoint.py, src/olmo_core/train/trainer.py, src/olmo_core/train/callbacks/checkpointer.py, src/olmo_core/train/callbacks/config_saver.py]
settings: save_interval=250, save_async, the save before training, max_checkpoints=3, the config saver, two ranks
directory: <save_folder>/
saves:
  - {step: 0}
  - {step: 250}
  - {step: 500}
save:
  - {write: "step{step}-tmp/train/rank{rank}.pt", as: torch, values: {global_step: "{step}", epoch: 1, world_size: 2}}
  - {rename: "step{step}-tmp", to: "step{step}"}
  - {write: "step{step}/model_and_optim", as: dcp, tensors: [model.embeddings.weight, optim.state.embeddings.weight.exp_avg]}
  - {write: "step{step}/tmpk3v9x2ab", as: json, values: {ephemeral: false}}
  - {rename: "step{step}/tmpk3v9x2ab", to: "step{step}/.metadata.json"}
  - {write: "step{step}/tmp7qd0m_fe", as: json, values: {trainer: {save_folder: "{root}"}}}
  - {rename: "step{step}/tmp7qd0m_fe", to: "step{step}/config.json"}
  - {write: "step{step}/tmpw81hc5zr", as: text, text: "data/part-0.npy"}
  - {rename: "step{step}/tmpw81hc5zr", to: "step{step}/data_paths.txt"}
resume:
  # A directory counts only if it also has train/rank0.pt and model_and_optim/.metadata.
  finds: {highest: "step{step}/.metadata.json"}
  needs: ["step{step}/.metadata.json", "step{step}/train/rank{rank}.pt", "step{step}/model_and_optim"]
