tool: nnU-Net v2
source:
  repository: MIC-DKFZ/nnUNet
  commit: "0e495086"
  files: [nnunetv2/training/nnUNetTrainer/nnUNetTrainer.py, nnunetv2/run/run_training.py]
settings: defaults (a save every 50 of 1000 epochs), resumed with --c
directory: nnUNet_results/<dataset>/<trainer>__<plans>__<configuration>/fold_0/
saves:
  - {step: 850, best: 831}
  - {step: 900, best: 887}
  - {step: 950, best: 887}
start:
  - {write: debug.json, as: json, values: {save_every: "50", num_epochs: "1000"}}
save:
  - {append: training_log_2026_3_1_10_15_00.txt}
  # The best file is written in any epoch that improves the score, also between saves.
  - {write: checkpoint_best.pth, as: torch, tensors: [network_weights.decoder.seg_layers.0.weight, optimizer_state.state.0.momentum_buffer], values: {current_epoch: "{best}", trainer_name: nnUNetTrainer}, only: [0, 1]}
  - {write: checkpoint_latest.pth, as: torch, tensors: [network_weights.decoder.seg_layers.0.weight, optimizer_state.state.0.momentum_buffer], values: {current_epoch: "{step}", trainer_name: nnUNetTrainer}}
  - {write: progress.png, as: binary}
end:
  - {write: checkpoint_final.pth, as: torch, tensors: [network_weights.decoder.seg_layers.0.weight, optimizer_state.state.0.momentum_buffer], values: {current_epoch: 1000, trainer_name: nnUNetTrainer}}
  - {remove: checkpoint_latest.pth}
  - {write: validation/summary.json, as: json, values: {foreground_mean: {Dice: 0.87}}}
resume:
  # The first that exists of checkpoint_final.pth, checkpoint_latest.pth and checkpoint_best.pth is taken.
  finds: {fixed: checkpoint_latest.pth}
  needs: [checkpoint_latest.pth]
