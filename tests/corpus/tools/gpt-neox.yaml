tool: GPT-NeoX
source:
  repository: EleutherAI/gpt-neox
  commit: ea7aefd8
  files: [megatron/checkpointing.py, megatron/model/gpt2_model.py, configs/125M.yml]
# The files are named and written by EleutherAI/DeeperSpeed, read at 91d1c55.
settings: configs/125M.yml (pipe_parallel_size=1, ZeRO 1, fp16, keep_last_n_checkpoints=4), two ranks
directory: checkpoints/
saves:
  - {step: 10000}
  - {step: 20000}
  - {step: 30000}
save:
  # Every layer with parameters has a file, and two of them stand for all here.
  - {write: "global_step{step}/layer_00-model_00-model_states.pt", as: torch, tensors: [word_embeddings.weight]}
  - {write: "global_step{step}/layer_02-model_00-model_states.pt", as: torch, tensors: [attention.query_key_value.weight]}
  - {write: "global_step{step}/mp_rank_00_model_states.pt", as: torch, tensors: [torch_rng_state], values: {iteration: "{step}", global_steps: "{step}", dp_world_size: 2, mp_world_size: 1}}
  - {write: "global_step{step}/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", as: torch, tensors: [optimizer_state_dict.base_optimizer_state.state.0.exp_avg, optimizer_state_dict.single_partition_of_fp32_groups.0]}
  - {write: zero_to_fp32.py, as: text, text: "#!/usr/bin/env python\n"}
  - {write: latest, as: text, text: "global_step{step}"}
  - {write: "global_step{step}/configs/125M.yml", as: text, text: "{{\"pipe_parallel_size\": 1}}\n"}
resume:
  finds: {pointer: latest}
  needs:
    - latest
    - "global_step{step}/layer_00-model_00-model_states.pt"
    - "global_step{step}/layer_02-model_00-model_states.pt"
    - "global_step{step}/mp_rank_00_model_states.pt"
    - "global_step{step}/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
