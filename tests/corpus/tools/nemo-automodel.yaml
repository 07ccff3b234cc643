tool: NeMo Automodel
source:
  repository: NVIDIA-NeMo/Automodel
  commit: 36044ad3d
  files: [nemo_automodel/recipes/base_recipe.py, nemo_automodel/components/checkpoint/checkpointing.py, nemo_automodel/components/checkpoint/lifecycle.py, nemo_automodel/components/checkpoint/utils.py]
settings: full fine-tuning with validation, the default safetensors format and save_consolidated=final, two ranks
directory: checkpoints/
saves:
  - {step: 19, next: 20, loss: 2.31}
  - {step: 39, next: 40, loss: 1.9}
  - {step: 59, next: 60, loss: 1.95}
save:
  - {append: training.jsonl}
  - {write: "epoch_0_step_{step}.reserving-5f0c1e7a9b3d4c62a8e1f07b6d2c9a34/.incomplete", as: empty}
  - {rename: "epoch_0_step_{step}.reserving-5f0c1e7a9b3d4c62a8e1f07b6d2c9a34", to: "epoch_0_step_{step}"}
  - {write: "epoch_0_step_{step}/losses.json", as: json, values: {val_loss: "{loss}"}}
  - {write: "epoch_0_step_{step}/dataloader/dataloader_dp_rank_{rank}.pt", as: torch}
  - {write: "epoch_0_step_{step}/rng/rng_global_rank_{rank}.pt", as: torch}
  - {write: "epoch_0_step_{step}/step_scheduler.pt", as: torch, values: {step: "{next}", epoch: 0}}
  - {write: "epoch_0_step_{step}/model/.hf_metadata/config.json", as: json, values: {model_type: llama}}
  - {write: "epoch_0_step_{step}/model/.hf_metadata/fqn_to_file_index_mapping.json", as: json, values: {model.embed_tokens.weight: 1}}
  - {write: "epoch_0_step_{step}/model/consolidate.sh", as: text, text: "#!/usr/bin/env bash\n"}
  - {write: "epoch_0_step_{step}/model/shard-00001-model-00001-of-00001.safetensors", as: safetensors, tensors: [model.embed_tokens.weight]}
  - {write: "epoch_0_step_{step}/model/shard-00002-model-00001-of-00001.safetensors", as: safetensors, tensors: [model.embed_tokens.weight]}
  - {write: "epoch_0_step_{step}/model/consolidated/config.json", as: json, values: {model_type: llama}, only: [2]}
  - {write: "epoch_0_step_{step}/model/consolidated/model-00001-of-00001.safetensors", as: safetensors, tensors: [model.embed_tokens.weight], only: [2]}
  - {write: "epoch_0_step_{step}/optim", as: dcp, tensors: [optim.state.model.embed_tokens.weight.exp_avg]}
  - {write: "epoch_0_step_{step}/config.yaml", as: text, text: "checkpoint:\n  checkpoint_dir: checkpoints/\n"}
  - {link: LATEST, to: "epoch_0_step_{step}"}
  - {remove: "epoch_0_step_{step}/.incomplete"}
  - {link: LOWEST_VAL, to: "epoch_0_step_{step}", only: [0, 1]}
resume:
  # If the link is missing or its directory has .incomplete, the highest step without that marker is taken.
  finds: {pointer: LATEST}
  needs:
    - LATEST
    - "epoch_0_step_{step}/config.yaml"
    - "epoch_0_step_{step}/dataloader"
    - "epoch_0_step_{step}/rng"
    - "epoch_0_step_{step}/step_scheduler.pt"
    - "epoch_0_step_{step}/model/shard-00001-model-00001-of-00001.safetensors"
    - "epoch_0_step_{step}/model/shard-00002-model-00001-of-00001.safetensors"
    - "epoch_0_step_{step}/optim"
