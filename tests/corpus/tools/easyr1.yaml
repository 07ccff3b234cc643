tool: EasyR1
source:
  repository: hiyouga/EasyR1
  commit: b44b311
  files: [verl/trainer/ray_trainer.py, verl/utils/checkpoint/fsdp_checkpoint_manager.py, verl/utils/checkpoint/checkpoint_manager.py, examples/config.yaml]
settings: GRPO, save_freq=5, save_limit=3, find_last_checkpoint, two ranks
directory: checkpoints/<project>/<experiment>/
saves:
  - {step: 5, best: 5, reward: 0.41}
  - {step: 10, best: 10, reward: 0.52}
  - {step: 15, best: 10, reward: 0.52}
start:
  - {write: experiment_config.json, as: json, values: {trainer: {save_checkpoint_path: "{root}", save_freq: 5}}}
save:
  - {append: experiment_log.jsonl}
  - {append: generations.log}
  - {write: "global_step_{step}/actor/model_world_size_2_rank_{rank}.pt", as: torch, tensors: [model.embed_tokens.weight]}
  - {write: "global_step_{step}/actor/optim_world_size_2_rank_{rank}.pt", as: torch, tensors: [state.model.embed_tokens.weight.exp_avg]}
  - {write: "global_step_{step}/actor/extra_state_world_size_2_rank_{rank}.pt", as: torch, tensors: [rng.cpu], values: {lr_scheduler: {last_epoch: "{step}"}}}
  - {write: "global_step_{step}/actor/huggingface/config.json", as: json, values: {model_type: qwen2}}
  - {write: "global_step_{step}/actor/huggingface/tokenizer.json", as: json, values: {version: "1.0"}}
  - {write: "global_step_{step}/dataloader.pt", as: torch}
  - {write: checkpoint_tracker.json, as: json, values: {best_global_step: "{best}", best_val_reward_score: "{reward}", last_global_step: "{step}", last_actor_path: "{root}/global_step_{step}/actor"}}
resume:
  finds: {pointer: checkpoint_tracker.json}
  needs:
    - checkpoint_tracker.json
    - "global_step_{step}/actor/model_world_size_2_rank_{rank}.pt"
    - "global_step_{step}/actor/optim_world_size_2_rank_{rank}.pt"
    - "global_step_{step}/actor/extra_state_world_size_2_rank_{rank}.pt"
    - "global_step_{step}/dataloader.pt"
