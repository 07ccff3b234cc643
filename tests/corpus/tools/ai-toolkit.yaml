tool: AI Toolkit (Ostris)
source:
  repository: ostris/ai-toolkit
  commit: 27a03a91
  files: [jobs/process/BaseSDTrainProcess.py, jobs/process/BaseTrainProcess.py, toolkit/metadata.py, config/examples/train_lora_flux_24gb.yaml]
settings: the FLUX LoRA example (save_every=250, adamw8bit); the last four saves are kept, so none is removed within three saves
directory: output/<name>/
saves:
  - {step: 250, epoch: 4}
  - {step: 500, epoch: 9}
  - {step: 750, epoch: 14}
start:
  - {write: config.yaml, as: text, text: "job: extension\nconfig:\n  name: my_first_flux_lora_v1\n"}
save:
  - {write: "my_first_flux_lora_v1_{step:09d}.safetensors", as: safetensors, tensors: [transformer.transformer_blocks.0.attn.to_q.lora_A.weight], values: {training_info: '{{"step": {step}, "epoch": {epoch}}}'}}
  # One optimizer file serves all saves and is overwritten in place.
  - {write: optimizer.pt, as: torch, tensors: [state.0.state1]}
end:
  - {write: my_first_flux_lora_v1.safetensors, as: safetensors, tensors: [transformer.transformer_blocks.0.attn.to_q.lora_A.weight], values: {training_info: '{{"step": 1000, "epoch": 19}}'}}
  - {write: optimizer.pt, as: torch, tensors: [state.0.state1]}
resume:
  # The order is by ctime, among all entries whose name starts with the job's name.
  finds: {newest: "my_first_flux_lora_v1_{step:09d}.safetensors"}
  needs: ["my_first_flux_lora_v1_{step:09d}.safetensors", optimizer.pt]
