tool: torchtune 0.6 (full fine-tuning)
source:
  package: torchtune==0.6.1
  files: [torchtune/training/checkpointing/_checkpointer.py, torchtune/training/checkpointing/_utils.py, recipes/full_finetune_single_device.py]
settings: FullModelHFCheckpointer, epochs=4, optimizer_in_bwd=False
directory: <output_dir>/
saves:
  - {step: 0, done: 1}
  - {step: 1, done: 2}
  - {step: 2, done: 3}
start:
  - {write: torchtune_config.yaml, as: text, text: "output_dir: {root}\nepochs: 4\n"}
save:
  - {append: logs/log_1760000000.txt}
  - {write: "epoch_{step}/model-00001-of-00001.safetensors", as: safetensors, tensors: [model.embed_tokens.weight]}
  - {write: "epoch_{step}/model.safetensors.index.json", as: json, values: {weight_map: {model.embed_tokens.weight: model-00001-of-00001.safetensors}}}
  # These two are copied from the base model and keep its modification times.
  - {write: "epoch_{step}/config.json", as: json, values: {model_type: llama}}
  - {write: "epoch_{step}/tokenizer.json", as: json, values: {version: "1.0"}}
  - {write: recipe_state/recipe_state.pt, as: torch, tensors: [optimizer.state.0.exp_avg], values: {epochs_run: "{done}", total_epochs: 4, seed: 1234}}
end:
  # The last epoch writes no recipe state, so the one on disk stays that of the epoch before.
  - {write: "epoch_{done}/model-00001-of-00001.safetensors", as: safetensors, tensors: [model.embed_tokens.weight]}
  - {write: "epoch_{done}/model.safetensors.index.json", as: json, values: {weight_map: {model.embed_tokens.weight: model-00001-of-00001.safetensors}}}
  - {write: "epoch_{done}/config.json", as: json, values: {model_type: llama}}
  - {write: "epoch_{done}/tokenizer.json", as: json, values: {version: "1.0"}}
resume:
  # The user lists the weights in checkpoint_files, and nothing checks that the recipe state is of the same epoch.
  finds: {argument: "epoch_{step}/model-00001-of-00001.safetensors"}
  needs: ["epoch_{step}/model-00001-of-00001.safetensors", recipe_state/recipe_state.pt]
