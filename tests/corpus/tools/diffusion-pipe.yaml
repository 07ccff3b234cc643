tool: diffusion-pipe
source:
  repository: tdrussell/diffusion-pipe
  commit: 8f83dbf
  # The state is written by runtime/engine.py and runtime/pipe/module.py of DeepSpeed, read at the pinned v0.18.4.
  files: [train.py, utils/saver.py, models/hunyuan_video.py, examples/main_example.toml]
settings: the example configuration (HunyuanVideo LoRA, one stage, checkpoint_every_n_minutes=120, save_every_n_epochs=2)
directory: <output_dir>/<start time>/
saves:
  - {step: 713, epoch: 3, exported: 2}
  - {step: 1431, epoch: 5, exported: 4}
  - {step: 2146, epoch: 7, exported: 6}
start:
  - {write: main_example.toml, as: text, text: "save_every_n_epochs = 2\ncheckpoint_every_n_minutes = 120\n"}
  - {write: dataset.toml, as: text, text: "resolutions = [512]\n"}
save:
  - {append: events.out.tfevents.1772360100.host.4242.0}
  # Adapters are exported on a schedule of their own, and a resume does not read them.
  - {write: "epoch{exported}/tmp/state_dict_0.bin", as: torch, tensors: [double_blocks.0.img_attn_qkv.lora_A.weight]}
  - {write: "epoch{exported}/adapter_config.json", as: json, values: {peft_type: LORA, r: 32}}
  - {write: "epoch{exported}/adapter_model.safetensors", as: safetensors, tensors: [transformer.double_blocks.0.img_attn_qkv.lora_A.weight]}
  - {copy: main_example.toml, to: "epoch{exported}/main_example.toml"}
  - {remove: "epoch{exported}/tmp"}
  # There is one such file for each layer of the pipeline.
  - {write: "global_step{step}/layer_01-model_states.pt", as: torch, tensors: [block.img_attn_qkv.lora_A.default.weight]}
  - {write: "global_step{step}/layer_02-model_states.pt", as: torch, tensors: [block.img_attn_qkv.lora_A.default.weight]}
  - {write: "global_step{step}/mp_rank_00_model_states.pt", as: torch, tensors: [optimizer.state.0.exp_avg], values: {module: null, global_steps: "{step}", step: "{step}", custom_loader: {epoch: "{epoch}"}}}
  - {write: latest, as: text, text: "global_step{step}"}
resume:
  finds: {pointer: latest}
  needs: [latest, "global_step{step}"]
