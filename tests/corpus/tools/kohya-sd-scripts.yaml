tool: kohya sd-scripts (train_network.py)
source:
  repository: kohya-ss/sd-scripts
  commit: 48d368fa
  # The state is written by accelerate/checkpointing.py, read in accelerate==1.16.0.
  files: [train_network.py, library/train_util.py]
settings: --save_state --save_every_n_epochs 1 --max_train_epochs 4 --output_name style --mixed_precision bf16, one process
directory: <output_dir>/
saves:
  - {step: 1, updates: 400}
  - {step: 2, updates: 800}
  - {step: 3, updates: 1200}
save:
  - {write: "style-{step:06d}.safetensors", as: safetensors, tensors: [lora_unet_mid_block_attentions_0_proj_in.lora_down.weight], values: {ss_epoch: "{step:d}", ss_steps: "{updates:d}"}}
  - {write: "style-{step:06d}-state/train_state.json", as: json, values: {current_epoch: "{step}", current_step: "{updates}"}}
  - {write: "style-{step:06d}-state/model.safetensors", as: safetensors, tensors: [lora_unet_mid_block_attentions_0_proj_in.lora_down.weight]}
  - {write: "style-{step:06d}-state/optimizer.bin", as: torch, tensors: [state.0.exp_avg]}
  - {write: "style-{step:06d}-state/scheduler.bin", as: torch, values: {last_epoch: "{updates}"}}
  - {write: "style-{step:06d}-state/random_states_0.pkl", as: torch, tensors: [torch_manual_seed]}
end:
  # The last epoch is saved only under these names without a number.
  - {write: style-state/train_state.json, as: json, values: {current_epoch: 4, current_step: 1600}}
  - {write: style-state/model.safetensors, as: safetensors, tensors: [lora_unet_mid_block_attentions_0_proj_in.lora_down.weight]}
  - {write: style-state/optimizer.bin, as: torch, tensors: [state.0.exp_avg]}
  - {write: style-state/scheduler.bin, as: torch, values: {last_epoch: 1600}}
  - {write: style-state/random_states_0.pkl, as: torch, tensors: [torch_manual_seed]}
  - {write: style.safetensors, as: safetensors, tensors: [lora_unet_mid_block_attentions_0_proj_in.lora_down.weight], values: {ss_epoch: "4", ss_steps: "1600"}}
resume:
  finds: {argument: "style-{step:06d}-state"}
  needs: ["style-{step:06d}-state"]
