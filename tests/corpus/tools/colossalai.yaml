tool: ColossalAI (Colossal-LLaMA)
source:
  repository: hpcaitech/ColossalAI
  commit: 4f9953be3
  files: [applications/Colossal-LLaMA/train.py, applications/Colossal-LLaMA/colossal_llama/utils/ckpt_io.py, colossalai/booster/plugin/gemini_plugin.py, colossalai/checkpoint_io/utils.py]
settings: the default Gemini plugin, --save_interval 1000, 1500 batches an epoch
directory: <save_dir>/
saves:
  # The step in the tool's names and files starts again in every epoch.
  - {step: 1000, epoch: 0, batch: 1000}
  - {step: 1500, epoch: 0, batch: 1500}
  - {step: 2500, epoch: 1, batch: 1000}
save:
  - {write: "epoch-{epoch}_step-{batch}/modeling/pytorch_model-00001.bin", as: torch, tensors: [model.embed_tokens.weight]}
  - {write: "epoch-{epoch}_step-{batch}/modeling/pytorch_model-00002.bin", as: torch, tensors: [lm_head.weight]}
  - {write: "epoch-{epoch}_step-{batch}/modeling/pytorch_model.bin.index.json", as: json, values: {weight_map: {model.embed_tokens.weight: pytorch_model-00001.bin, lm_head.weight: pytorch_model-00002.bin}}}
  - {write: "epoch-{epoch}_step-{batch}/modeling/config.json", as: json, values: {model_type: llama}}
  - {write: "epoch-{epoch}_step-{batch}/optimizer/pytorch_optim_group.bin", as: torch}
  - {write: "epoch-{epoch}_step-{batch}/optimizer/pytorch_optim-00001.bin", as: torch, tensors: [0.exp_avg]}
  - {write: "epoch-{epoch}_step-{batch}/optimizer/pytorch_optim.bin.index.json", as: json, values: {metadata: {param_groups: pytorch_optim_group.bin}, weight_map: {"0": pytorch_optim-00001.bin}}}
  - {write: "epoch-{epoch}_step-{batch}/lr_scheduler", as: torch}
  - {write: "epoch-{epoch}_step-{batch}/running_states.json", as: json, values: {epoch: "{epoch}", step: "{batch}", sample_start_index: "{batch}"}}
end:
  - {write: modeling/pytorch_model-00001.bin, as: torch, tensors: [model.embed_tokens.weight]}
  - {write: modeling/pytorch_model-00002.bin, as: torch, tensors: [lm_head.weight]}
  - {write: modeling/pytorch_model.bin.index.json, as: json, values: {weight_map: {model.embed_tokens.weight: pytorch_model-00001.bin, lm_head.weight: pytorch_model-00002.bin}}}
  - {write: modeling/config.json, as: json, values: {model_type: llama}}
resume:
  finds: {argument: "epoch-{epoch}_step-{batch}"}
  needs: ["epoch-{epoch}_step-{batch}"]
