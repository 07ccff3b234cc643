tool: NeMo 1 with model-parallel .ckpt files
source:
  package: nemo-toolkit==1.23.0
  files: [nemo/utils/exp_manager.py, nemo/utils/callbacks/nemo_model_checkpoint.py, nemo/utils/model_utils.py, nemo/collections/nlp/parts/nlp_overrides.py]
# The order of the saves and removals is that of pytorch-lightning 2.0.7.
settings: Megatron GPT with mcore_gpt=False and the example's file name, tensor_model_parallel_size=2, save_top_k=10, resume_if_exists
directory: nemo_experiments/megatron_gpt/checkpoints/
saves:
  - {step: 100, loss: "6.12", samples: "800.0"}
  - {step: 200, loss: "5.40", samples: "1600.0"}
  - {step: 300, loss: "5.03", samples: "2400.0"}
save:
  - {write: "mp_rank_{rank:02d}/megatron_gpt--val_loss={loss}-step={step}-consumed_samples={samples}.ckpt", as: torch, tensors: [state_dict.model.language_model.embedding.word_embeddings.weight, optimizer_states.0.state.0.exp_avg], values: {global_step: "{step}", epoch: 0}}
  - {write: "mp_rank_{rank:02d}/megatron_gpt--val_loss={loss}-step={step}-consumed_samples={samples}-last.ckpt", as: torch, tensors: [state_dict.model.language_model.embedding.word_embeddings.weight, optimizer_states.0.state.0.exp_avg], values: {global_step: "{step}", epoch: 0}}
  - {remove: "mp_rank_{rank:02d}/megatron_gpt--val_loss={previous[loss]}-step={previous[step]}-consumed_samples={previous[samples]}-last.ckpt"}
resume:
  # The tool counts on there being one *last.ckpt for each rank, and takes the first that it lists.
  finds: {highest: "mp_rank_00/megatron_gpt--val_loss={loss}-step={step}-consumed_samples={samples}-last.ckpt"}
  needs: ["mp_rank_{rank:02d}/megatron_gpt--val_loss={loss}-step={step}-consumed_samples={samples}-last.ckpt"]
