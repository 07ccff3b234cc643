tool: PaddleDetection
source:
  repository: PaddlePaddle/PaddleDetection
  commit: "666f597fd0"
  files: [ppdet/engine/callbacks.py, ppdet/engine/trainer.py, ppdet/utils/checkpoint.py]
settings: use_ema=true, snapshot_epoch=5, epoch=20, --eval
directory: output/
saves:
  - {step: 4, epochs: 5, ap: 0.21}
  - {step: 9, epochs: 10, ap: 0.33}
  - {step: 14, epochs: 15, ap: 0.32}
save:
  # The averaged weights are in .pdparams and the trained ones in .pdema.
  - {write: "{step}.pdparams", as: pickle, tensors: [backbone.stem.conv1.conv.weight]}
  - {write: "{step}.pdema", as: pickle, tensors: [backbone.stem.conv1.conv.weight]}
  - {write: "{step}.pdopt", as: pickle, tensors: [conv2d_0.w_0_velocity_0], values: {last_epoch: "{epochs}"}}
  - {write: "{step}.pdstates", as: pickle, values: {metric: "{ap}", epoch: "{epochs}"}}
  - {write: best_model.pdstates, as: pickle, values: {metric: "{ap}", epoch: "{epochs}"}, only: [0, 1]}
  - {write: best_model.pdparams, as: pickle, tensors: [backbone.stem.conv1.conv.weight], only: [0, 1]}
  - {write: best_model.pdema, as: pickle, tensors: [backbone.stem.conv1.conv.weight], only: [0, 1]}
  - {write: best_model/model.pdparams, as: pickle, tensors: [backbone.stem.conv1.conv.weight], only: [0, 1]}
  - {write: best_model.pdopt, as: pickle, tensors: [conv2d_0.w_0_velocity_0], values: {last_epoch: "{epochs}"}, only: [0, 1]}
end:
  - {write: model_final.pdparams, as: pickle, tensors: [backbone.stem.conv1.conv.weight]}
  - {write: model_final.pdema, as: pickle, tensors: [backbone.stem.conv1.conv.weight]}
  - {write: model_final.pdopt, as: pickle, tensors: [conv2d_0.w_0_velocity_0], values: {last_epoch: 20}}
  - {write: model_final.pdstates, as: pickle, values: {metric: 0.32, epoch: 20}}
resume:
  # The suffix may be left off, and a missing .pdema or .pdopt is passed over without a message.
  finds: {argument: "{step}.pdparams"}
  needs: ["{step}.pdparams", "{step}.pdema", "{step}.pdopt"]
