tool: LeRobot
source:
  package: lerobot==0.7.1
  files: [lerobot/common/train_utils.py, lerobot/scripts/lerobot_train.py, lerobot/configs/train.py, lerobot/optim/optimizers.py, lerobot/processor/pipeline.py]
settings: ACT policy (which has no scheduler), save_freq=20000, one process
directory: outputs/train/<job>/checkpoints/
saves:
  - {step: 20000}
  - {step: 40000}
  - {step: 60000}
save:
  - {write: "{step:06d}/pretrained_model/config.json", as: json, values: {type: act}}
  - {write: "{step:06d}/pretrained_model/model.safetensors", as: safetensors, tensors: [model.action_head.weight]}
  - {write: "{step:06d}/pretrained_model/train_config.json", as: json, values: {steps: 100000, save_freq: 20000, resume: false}}
  - {write: "{step:06d}/pretrained_model/policy_preprocessor_step_3_normalizer_processor.safetensors", as: safetensors, tensors: [action.mean]}
  - {write: "{step:06d}/pretrained_model/policy_preprocessor.json", as: json, values: {name: policy_preprocessor}}
  - {write: "{step:06d}/pretrained_model/policy_postprocessor_step_0_unnormalizer_processor.safetensors", as: safetensors, tensors: [action.mean]}
  - {write: "{step:06d}/pretrained_model/policy_postprocessor.json", as: json, values: {name: policy_postprocessor}}
  - {write: "{step:06d}/training_state/training_step.json", as: json, values: {step: "{step}", dp_world_size: 1, batch_size: 8}}
  - {write: "{step:06d}/training_state/rng_state.safetensors", as: safetensors, tensors: [torch_rng_state]}
  - {write: "{step:06d}/training_state/optimizer_state.safetensors", as: safetensors, tensors: [state/0/exp_avg]}
  - {write: "{step:06d}/training_state/optimizer_param_groups.json", as: text, text: '[{{"lr": 1e-05, "params": [0]}}]'}
  - {remove: last}
  - {link: last, to: "{step:06d}"}
resume:
  # The user passes last/pretrained_model/train_config.json as --config_path.
  finds: {pointer: last}
  needs: [last, "{step:06d}"]
