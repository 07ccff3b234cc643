tool: verl
source:
  repository: volcengine/verl
  commit: b178a3cd5
  files: [verl/trainer/ppo/ray_trainer.py, verl/utils/checkpoint/fsdp_checkpoint_manager.py, verl/trainer/config/ppo_trainer.yaml]
settings: GRPO with FSDP, save_freq=20, resume_mode=auto, no rotation (the default), two ranks
directory: checkpoints/<project>/<experiment>/
saves:
  - {step: 20}
  - {step: 40}
  - {step: 60}
save:
  - {write: "global_step_{step}/actor/model_world_size_2_rank_{rank}.pt", as: torch, tensors: [model.embed_tokens.weight]}
  - {write: "global_step_{step}/actor/optim_world_size_2_rank_{rank}.pt", as: torch, tensors: [state.0.exp_avg]}
  - {write: "global_step_{step}/actor/extra_state_world_size_2_rank_{rank}.pt", as: torch, tensors: [rng.cpu], values: {lr_scheduler: {last_epoch: "{step}"}}}
  - {write: "global_step_{step}/actor/huggingface/config.json", as: json, values: {model_type: qwen2}}
  - {write: "global_step_{step}/actor/huggingface/tokenizer.json", as: json, values: {version: "1.0"}}
  - {write: "global_step_{step}/actor/fsdp_config.json", as: json, values: {FSDP_version: 1, world_size: 2}}
  - {write: "global_step_{step}/data.pt", as: torch}
  - {write: latest_checkpointed_iteration.txt, as: text, text: "{step}"}
resume:
  finds: {pointer: latest_checkpointed_iteration.txt}
  needs:
    - latest_checkpointed_iteration.txt
    - "global_step_{step}/actor/model_world_size_2_rank_{rank}.pt"
    - "global_step_{step}/actor/optim_world_size_2_rank_{rank}.pt"
    - "global_step_{step}/actor/extra_state_world_size_2_rank_{rank}.pt"
    - "global_step_{step}/data.pt"
