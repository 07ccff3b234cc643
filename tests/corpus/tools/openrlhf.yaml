tool: OpenRLHF (PPO)
source:
  repository: OpenRLHF/OpenRLHF
  commit: 3c3be623
  files: [openrlhf/utils/deepspeed/deepspeed.py, openrlhf/trainer/ppo_trainer.py, openrlhf/trainer/ray/ppo_actor.py, openrlhf/trainer/ray/ppo_critic.py]
# The files under _actor and _critic, but for metric.json, are written by deepspeedai/DeepSpeed, read at edaa722.
settings: ZeRO 2, bf16, a critic, ckpt.save_steps=20, ckpt.max_num=3, ckpt.save_hf, ckpt.load_enable, no evaluation, two ranks
directory: ckpt/checkpoints_ppo_ray/
saves:
  - {step: 20, updates: 160}
  - {step: 40, updates: 320}
  - {step: 60, updates: 480}
save:
  - {write: "_actor/global_step{step}/mp_rank_00_model_states.pt", as: torch, tensors: [module.model.embed_tokens.weight], values: {global_step: "{step}", global_steps: "{updates}", episode: 0, dp_world_size: 2, mp_world_size: 1}}
  - {write: "_actor/global_step{step}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", as: torch, tensors: [optimizer_state_dict.base_optimizer_state.state.0.exp_avg]}
  - {write: _actor/zero_to_fp32.py, as: text, text: "#!/usr/bin/env python\n"}
  - {write: _actor/latest, as: text, text: "global_step{step}"}
  - {write: "_actor/global_step{step}/metric.json", as: json, values: {metric_key: null, metric_value: null}}
  # The critic saves from its own processes, at the same time as the actor.
  - {write: "_critic/global_step{step}/mp_rank_00_model_states.pt", as: torch, tensors: [module.model.embed_tokens.weight], values: {global_steps: "{updates}", dp_world_size: 2, mp_world_size: 1}}
  - {write: "_critic/global_step{step}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", as: torch, tensors: [optimizer_state_dict.base_optimizer_state.state.0.exp_avg]}
  - {write: _critic/zero_to_fp32.py, as: text, text: "#!/usr/bin/env python\n"}
  - {write: _critic/latest, as: text, text: "global_step{step}"}
  - {write: "_critic/global_step{step}/metric.json", as: json, values: {metric_key: null, metric_value: null}}
  - {write: "global_step{step}_hf/config.json", as: json, values: {model_type: llama}}
  - {write: "global_step{step}_hf/model.safetensors", as: safetensors, tensors: [model.embed_tokens.weight]}
  - {write: "global_step{step}_hf/tokenizer.json", as: json, values: {version: "1.0"}}
resume:
  # The critic follows its own pointer, and nothing checks that the two agree.
  finds: {pointer: _actor/latest}
  needs:
    - _actor/latest
    - "_actor/global_step{step}/mp_rank_00_model_states.pt"
    - "_actor/global_step{step}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
    - _critic/latest
    - "_critic/global_step{step}/mp_rank_00_model_states.pt"
    - "_critic/global_step{step}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
