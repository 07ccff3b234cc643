tool: LLaMA-Factory
source:
  repository: hiyouga/LLaMA-Factory
  commit: ff6d4d12e
  files: [src/llamafactory/train/sft/workflow.py, src/llamafactory/hparams/parser.py, examples/train_lora/qwen3_lora_sft.yaml]
# The checkpoints are written by transformers, read at 4.57.1, and peft, read at 0.18.1.
settings: LoRA fine-tuning, save_steps=500, plot_loss, overwrite_output_dir=false, two ranks
directory: saves/<model>/lora/sft/
saves:
  - {step: 500, epoch: 1.0}
  - {step: 1000, epoch: 2.0}
  - {step: 1500, epoch: 3.0}
save:
  - {append: trainer_log.jsonl}
  - {write: "checkpoint-{step}/README.md", as: text, text: "---\nlibrary_name: peft\n---\n"}
  - {write: "checkpoint-{step}/adapter_model.safetensors", as: safetensors, tensors: [base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight]}
  - {write: "checkpoint-{step}/adapter_config.json", as: json, values: {peft_type: LORA, r: 8}}
  - {write: "checkpoint-{step}/tokenizer.json", as: json, values: {version: "1.0"}}
  - {write: "checkpoint-{step}/training_args.bin", as: torch}
  - {write: "checkpoint-{step}/optimizer.pt", as: torch, tensors: [state.0.exp_avg]}
  - {write: "checkpoint-{step}/scheduler.pt", as: torch, values: {last_epoch: "{step}"}}
  - {write: "checkpoint-{step}/rng_state_{rank}.pth", as: torch, tensors: [cpu]}
  - {write: "checkpoint-{step}/trainer_state.json", as: json, values: {global_step: "{step}", epoch: "{epoch}", max_steps: 1500, best_model_checkpoint: null}}
end:
  - {write: README.md, as: text, text: "---\nlibrary_name: peft\n---\n"}
  - {write: adapter_model.safetensors, as: safetensors, tensors: [base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight]}
  - {write: adapter_config.json, as: json, values: {peft_type: LORA, r: 8}}
  - {write: tokenizer.json, as: json, values: {version: "1.0"}}
  - {write: training_args.bin, as: torch}
  - {write: train_results.json, as: json, values: {epoch: "{epoch}", train_loss: 0.93}}
  - {write: all_results.json, as: json, values: {epoch: "{epoch}", train_loss: 0.93}}
  - {write: trainer_state.json, as: json, values: {global_step: "{step}", epoch: "{epoch}", max_steps: 1500, best_model_checkpoint: null}}
  - {write: training_loss.png, as: binary}
  - {write: README.md, as: text, text: "---\nlibrary_name: peft\nlicense: other\n---\n"}
resume:
  finds: {highest: "checkpoint-{step}"}
  needs:
    - "checkpoint-{step}/adapter_model.safetensors"
    - "checkpoint-{step}/adapter_config.json"
    - "checkpoint-{step}/optimizer.pt"
    - "checkpoint-{step}/scheduler.pt"
    - "checkpoint-{step}/rng_state_{rank}.pth"
    - "checkpoint-{step}/trainer_state.json"
