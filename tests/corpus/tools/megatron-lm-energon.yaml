tool: Megatron-LM with Energon dataloader state
source:
  repository: NVIDIA/Megatron-LM
  commit: d98e8a64dd
  files: [megatron/training/checkpointing.py, examples/multimodal/dataloader_provider.py, examples/multimodal/pretrain_mistral_clip.sh]
settings: as in the multimodal example (--ckpt-format torch, --use-distributed-optimizer, --dataloader-save <save>/dataloader), but two data-parallel ranks and no tensor parallelism
directory: <output>/checkpoints/
saves:
  - {step: 1000}
  - {step: 2000}
  - {step: 3000}
save:
  - {write: "dataloader/iter_{step:07d}/mp_rank_00/train_dataloader_dprank{rank:03d}.pt", as: torch, values: {dataloader_state_dict: {}}}
  # The key before exp_avg is a tuple of two dtypes.
  - {write: "iter_{step:07d}/mp_rank_00/distrib_optim.pt", as: torch, tensors: ["0.(bfloat16, float32).exp_avg"], values: {buckets_coalesced: true}}
  - {write: "iter_{step:07d}/mp_rank_00/model_optim_rng.pt", as: torch, tensors: [model.language_model.embedding.word_embeddings.weight], values: {iteration: "{step}", checkpoint_version: 3.0}}
  - {write: latest_checkpointed_iteration.txt, as: text, text: "{step}"}
resume:
  finds: {pointer: latest_checkpointed_iteration.txt}
  # Without the dataloader's files a resume prints a line and reads the data from its start.
  needs: [latest_checkpointed_iteration.txt, "iter_{step:07d}", "dataloader/iter_{step:07d}"]
