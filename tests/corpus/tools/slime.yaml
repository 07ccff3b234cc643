tool: slime
source:
  repository: THUDM/slime
  commit: 624b824a8
  files: [train.py, slime/rollout/data_source.py, slime/backends/megatron_utils/model.py]
# The iter_* directories are written by NVIDIA/Megatron-LM, read at 1dcf0da, the commit that slime pins.
settings: the Megatron backend, --save-interval 20, --load equal to --save, no critic, two ranks
directory: <the directory given with --save>/
saves:
  - {step: 19, samples: 640}
  - {step: 39, samples: 1280}
  - {step: 59, samples: 1920}
save:
  - {write: "iter_{step:07d}/common.pt", as: torch, values: {iteration: "{step}", checkpoint_version: 3.0}}
  - {write: "iter_{step:07d}", as: dcp, tensors: [embedding.word_embeddings.weight, "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_0.exp_avg"]}
  - {write: "iter_{step:07d}/metadata.json", as: json, values: {sharded_backend: torch_dist, sharded_backend_version: 1}}
  - {write: latest_checkpointed_iteration.txt, as: text, text: "{step}"}
  - {write: "rollout/global_dataset_state_dict_{step}.pt", as: torch, values: {sample_offset: "{samples}", epoch_id: 0}}
resume:
  finds: {pointer: latest_checkpointed_iteration.txt}
  # Without the rollout file a resume carries on, with the prompts from their start.
  needs: [latest_checkpointed_iteration.txt, "iter_{step:07d}", "rollout/global_dataset_state_dict_{step}.pt"]
