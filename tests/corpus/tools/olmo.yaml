tool: OLMo (the older trainer)
source:
  repository: allenai/OLMo
  commit: 59a53e3f
  files: [olmo/train.py, olmo/checkpoint.py, olmo/util.py, scripts/train.py]
settings: FSDP with the default torch_legacy checkpointer, save_interval=1000, save_interval_unsharded=10000, try_load_latest_save, two ranks
directory: <save_folder>/
saves:
  - {step: 1000}
  - {step: 2000}
  - {step: 3000}
start:
  - {write: config.yaml, as: text, text: "save_folder: {root}\nsave_interval: 1000\n"}
  # Despite its name this is a raw array, which every start builds again.
  - {write: train_data/global_indices.npy, as: binary}
save:
  - {append: "data-indices/rank{rank}.tsv.gz"}
  - {write: "step{step}-tmp/rank{rank}.pt", as: torch, tensors: [model.transformer.wte.weight, optim.state.transformer.wte.weight.exp_avg], values: {global_step: "{step}", epoch: 0, world_size: 2}}
  - {write: "step{step}-tmp/config.yaml", as: text, text: "save_folder: {root}\nsave_interval: 1000\n"}
  - {rename: "step{step}-tmp", to: "step{step}"}
  - {remove: latest}
  - {link: latest, to: "step{step}"}
end:
  - {write: "step{step}-unsharded-tmp/model.pt", as: torch, tensors: [transformer.wte.weight]}
  - {write: "step{step}-unsharded-tmp/optim.pt", as: torch, tensors: [state.transformer.wte.weight.exp_avg]}
  - {write: "step{step}-unsharded-tmp/train.pt", as: torch, values: {global_step: "{step}", epoch: 0, world_size: 2}}
  - {write: "step{step}-unsharded-tmp/config.yaml", as: text, text: "save_folder: {root}\nsave_interval: 1000\n"}
  - {rename: "step{step}-unsharded-tmp", to: "step{step}-unsharded"}
  - {link: latest-unsharded, to: "step{step}-unsharded"}
resume:
  # The search ignores the links, and prefers the sharded of two saves of one step.
  finds: {highest: "step{step}"}
  needs: ["step{step}/rank{rank}.pt"]
