tool: Diffusers DreamBooth LoRA script
source:
  repository: huggingface/diffusers
  commit: 58eb52c080
  # The state is written by accelerate/checkpointing.py, read in accelerate==1.16.0.
  files: [examples/dreambooth/train_dreambooth_lora.py]
settings: --checkpointing_steps 500 --mixed_precision fp16 --resume_from_checkpoint latest, one process
directory: <output_dir>/
saves:
  - {step: 500}
  - {step: 1000}
  - {step: 1500}
save:
  - {append: logs/dreambooth-lora/events.out.tfevents.1772360100.host.4242.0}
  - {write: "checkpoint-{step}/pytorch_lora_weights.safetensors", as: safetensors, tensors: [unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q.lora.down.weight]}
  - {write: "checkpoint-{step}/optimizer.bin", as: torch, tensors: [state.0.exp_avg]}
  - {write: "checkpoint-{step}/scheduler.bin", as: torch, values: {last_epoch: "{step}"}}
  - {write: "checkpoint-{step}/scaler.pt", as: torch, values: {scale: 65536.0}}
  - {write: "checkpoint-{step}/random_states_0.pkl", as: torch, tensors: [torch_manual_seed]}
end:
  - {write: pytorch_lora_weights.safetensors, as: safetensors, tensors: [unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q.lora.down.weight]}
resume:
  # The step is taken from the directory's name, and any other entry that starts with "checkpoint" must have a number after its first hyphen.
  finds: {highest: "checkpoint-{step}"}
  needs: ["checkpoint-{step}"]
