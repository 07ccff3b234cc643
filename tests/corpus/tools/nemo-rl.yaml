tool: NeMo RL
source:
  repository: NVIDIA-NeMo/RL
  commit: 7ea279abf
  files: [nemo_rl/utils/checkpoint.py, nemo_rl/algorithms/grpo.py, nemo_rl/models/automodel/checkpoint.py, examples/configs/grpo_math_1B.yaml]
settings: GRPO with the DTensor v2 policy, save_period=10, keep_top_k=3, two ranks
directory: results/grpo/
saves:
  - {step: 10, accuracy: 0.31}
  - {step: 20, accuracy: 0.38}
  - {step: 30, accuracy: 0.36}
save:
  - {write: "tmp_step_{step}/training_info.json", as: json, values: {current_step: "{step}", total_steps: "{step}", current_epoch: 0, "val:accuracy": "{accuracy}"}}
  - {write: "tmp_step_{step}/config.yaml", as: text, text: "checkpointing:\n  checkpoint_dir: results/grpo\n"}
  - {write: "tmp_step_{step}/policy/weights/model/.hf_metadata/config.json", as: json, values: {model_type: qwen2}}
  # The weights and the optimizer are written in the background, and the operations below do not wait for them.
  - {write: "tmp_step_{step}/policy/weights/model/shard-00001-model-00001-of-00001.safetensors", as: safetensors, tensors: [model.embed_tokens.weight]}
  - {write: "tmp_step_{step}/policy/weights/model/shard-00002-model-00001-of-00001.safetensors", as: safetensors, tensors: [model.embed_tokens.weight]}
  - {write: "tmp_step_{step}/policy/optimizer/optim", as: dcp, tensors: [optim.state.model.embed_tokens.weight.exp_avg]}
  - {write: "tmp_step_{step}/policy/tokenizer/tokenizer.json", as: json, values: {version: "1.0"}}
  - {write: "tmp_step_{step}/train_dataloader.pt", as: torch}
  - {rename: "tmp_step_{step}", to: "step_{step}"}
  # This file is for monitoring, and can come before the rename, which another thread does.
  - {write: latest_checkpoint_status.json, as: json, values: {last_checkpoint_step: "{step}"}}
resume:
  finds: {highest: "step_{step}"}
  needs:
    - "step_{step}/training_info.json"
    - "step_{step}/policy/weights/model/shard-00001-model-00001-of-00001.safetensors"
    - "step_{step}/policy/weights/model/shard-00002-model-00001-of-00001.safetensors"
    - "step_{step}/policy/optimizer"
    - "step_{step}/train_dataloader.pt"
