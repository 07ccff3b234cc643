tool: SpeechBrain
source:
  package: speechbrain==1.1.2
  # The names of the recoverables are those of templates/speaker_id in speechbrain/speechbrain at 20509e8.
  files: [speechbrain/utils/checkpoints.py, speechbrain/core.py, speechbrain/utils/epoch_loop.py, speechbrain/dataio/dataloader.py]
settings: save_and_keep_only after each epoch, which keeps the most recent save and the one with the lowest error
directory: results/<recipe>/<seed>/save/
saves:
  - {step: 1, stamp: "2026-03-01+10-15-07", unixtime: "1772360107.41", error: "0.31", updates: 143}
  - {step: 2, stamp: "2026-03-01+10-27-52", unixtime: "1772360872.08", error: "0.34", updates: 286}
  - {step: 3, stamp: "2026-03-01+10-40-31", unixtime: "1772361631.77", error: "0.19", updates: 429}
start:
  - {write: label_encoder.txt, as: text, text: "'163' => 0\n'7367' => 1\n"}
save:
  # The file that marks a directory as a checkpoint is written first.
  - {write: "CKPT+{stamp}+00/CKPT.yaml", as: text, text: "# yamllint disable\nend-of-epoch: true\nerror: {error}\nunixtime: {unixtime}\n"}
  - {write: "CKPT+{stamp}+00/embedding_model.ckpt", as: torch, tensors: [blocks.0.conv.weight]}
  - {write: "CKPT+{stamp}+00/classifier.ckpt", as: torch, tensors: [out.w.weight]}
  - {write: "CKPT+{stamp}+00/normalizer.ckpt", as: torch, tensors: [glob_mean]}
  - {write: "CKPT+{stamp}+00/counter.ckpt", as: text, text: "{step}"}
  - {write: "CKPT+{stamp}+00/brain.ckpt", as: text, text: "avg_train_loss: 0.0\noptimizer_step: {updates}\nstep: 0\n"}
  - {write: "CKPT+{stamp}+00/dataloader-TRAIN.ckpt", as: text, text: "143"}
  - {write: "CKPT+{stamp}+00/optimizer.ckpt", as: torch, tensors: [state.0.exp_avg]}
  - {remove: "CKPT+2026-03-01+10-15-07+00", only: [2]}
  - {remove: "CKPT+{previous[stamp]}+00", only: [2]}
resume:
  # The order is by the unixtime in CKPT.yaml, not by the file system's time.
  finds: {newest: "CKPT+{stamp}+00"}
  needs: ["CKPT+{stamp}+00", label_encoder.txt]
