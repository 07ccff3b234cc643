tool: LitGPT (pretrain)
source:
  repository: Lightning-AI/litgpt
  commit: "26857050"
  files: [litgpt/pretrain.py, litgpt/utils.py, litgpt/parser_config.py]
settings: save_interval=1000, one device, four iterations a step, a tokenizer_dir, --resume auto
directory: out/pretrain/
saves:
  - {step: 1000, iter: 4000}
  - {step: 2000, iter: 8000}
  - {step: 3000, iter: 12000}
save:
  - {append: logs/tensorboard/version_0/events.out.tfevents.1760000000.node0.4242.0}
  # Lightning writes this file in the system's temporary directory and moves it here.
  - {write: "step-{step:08d}/lit_model.pth", as: torch, tensors: [model.transformer.wte.weight, optimizer.state.0.exp_avg], values: {iter_num: "{iter}", step_count: "{step}"}}
  - {write: "step-{step:08d}/hyperparameters.yaml", as: text, text: "model_name: pythia-160m\nout_dir: out/pretrain\n"}
  - {write: "step-{step:08d}/config.json", as: json, values: {model_type: gpt_neox}}
  - {write: "step-{step:08d}/tokenizer.json", as: json, values: {version: "1.0"}}
  - {write: "step-{step:08d}/model_config.yaml", as: text, text: "name: pythia-160m\n"}
end:
  - {write: final/lit_model.pth, as: torch, tensors: [model.transformer.wte.weight, optimizer.state.0.exp_avg], values: {iter_num: "{iter}", step_count: "{step}"}}
  - {write: final/hyperparameters.yaml, as: text, text: "model_name: pythia-160m\nout_dir: out/pretrain\n"}
  - {write: final/config.json, as: json, values: {model_type: gpt_neox}}
  - {write: final/tokenizer.json, as: json, values: {version: "1.0"}}
  - {write: final/model_config.yaml, as: text, text: "name: pythia-160m\n"}
resume:
  finds: {highest: "step-{step:08d}/lit_model.pth"}
  needs: ["step-{step:08d}/lit_model.pth"]
