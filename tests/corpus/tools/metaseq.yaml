tool: metaseq
source:
  repository: facebookresearch/metaseq
  commit: f7ffa5f
  files: [metaseq/checkpoint_utils.py, metaseq/trainer.py, metaseq/cli/train.py, metaseq/distributed/utils.py]
settings: FSDP with --use-sharded-state, --save-interval-updates 2000, an absolute --save-dir, no upload, two ranks
directory: <save_dir>/
saves:
  - {step: 2000}
  - {step: 4000}
  - {step: 6000}
start:
  - {write: config.yml, as: text, text: "checkpoint:\n  save_dir: {root}\n"}
save:
  - {append: train.log}
  - {write: "checkpoint_{step}-model_part-0-shard{rank}.pt", as: torch, tensors: [model.flat_param_0, last_optimizer_state.state.0.exp_avg], values: {optimizer_history: [{num_updates: "{step}"}], extra_state: {train_iterator: {epoch: 1}}}}
  # Each rank replaces its own link from a background thread, without waiting for the others.
  - {remove: checkpoint_last-model_part-0-shard0.pt}
  - {link: checkpoint_last-model_part-0-shard0.pt, to: "{root}/checkpoint_{step}-model_part-0-shard0.pt"}
  - {remove: checkpoint_last-model_part-0-shard1.pt}
  - {link: checkpoint_last-model_part-0-shard1.pt, to: "{root}/checkpoint_{step}-model_part-0-shard1.pt"}
resume:
  finds: {pointer: checkpoint_last-model_part-0-shard0.pt}
  needs: ["checkpoint_last-model_part-0-shard{rank}.pt", "checkpoint_{step}-model_part-0-shard{rank}.pt"]
