tool: Nanotron
source:
  repository: huggingface/nanotron
  commit: "2411b022"
  files: [src/nanotron/trainer.py, src/nanotron/serialize/main.py, src/nanotron/serialize/weights.py, src/nanotron/serialize/optimizer.py, src/nanotron/serialize/random.py, src/nanotron/serialize/metadata.py]
settings: checkpoint_interval=10, tp=2, dp=1, pp=1, zero_stage=0
directory: <checkpoints_path>/
saves:
  - {step: 10}
  - {step: 20}
  - {step: 30}
save:
  - {write: "{step}/config.yaml", as: text, text: "general:\n  step: {step}\n"}
  # Every parameter has its own directory and file, and two of them stand for all here.
  - {write: "{step}/model/model/token_position_embeddings/pp_block/token_embedding/model_weight_pp-rank-0-of-1_tp-rank-{rank}-of-2.safetensors", as: safetensors, tensors: [data]}
  - {write: "{step}/model/model/final_layer_norm/pp_block/model_weight.safetensors", as: safetensors, tensors: [data]}
  - {write: "{step}/optimizer/optimizer_config.json", as: json, values: {parallelism: {tp_size: "2", dp_size: "1", pp_size: "1"}}}
  - {write: "{step}/optimizer/optimizer_pp-0-of-1_tp-{rank}-of-2_exp-0-of-1.pt", as: torch, tensors: [state.0.exp_avg]}
  - {write: "{step}/lr_scheduler/lr_scheduler_pp-0-of-1_tp-{rank}-of-2_exp-0-of-1.pt", as: torch, values: {last_epoch: "{step}"}}
  - {write: "{step}/checkpoint_metadata.json", as: json, values: {tp: 2, dp: 1, metas: {last_train_step: "{step}"}}}
  # The trainer does not read the random states back.
  - {write: "{step}/random/tp-{rank}-of-2_dp-0-of-1_pp-0-of-1.pt", as: torch}
  - {write: latest.txt, as: text, text: "{step}"}
  - {write: "{step}/model_config.json", as: json, values: {hidden_size: 16}}
resume:
  finds: {pointer: latest.txt}
  needs: [latest.txt, "{step}/model", "{step}/optimizer", "{step}/lr_scheduler", "{step}/checkpoint_metadata.json"]
