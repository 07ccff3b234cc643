tool: fairseq2
source:
  repository: facebookresearch/fairseq2
  commit: 027bdebca
  files: [src/fairseq2/checkpoint/manager.py, src/fairseq2/checkpoint/model_metadata.py, src/fairseq2/trainer.py]
settings: FSDP over two ranks, a save and a scored validation every 1000 steps, no rotation (the default)
directory: <output_dir>/checkpoints/
saves:
  - {step: 1000, score: "-2.31"}
  - {step: 2000, score: "-1.9"}
  - {step: 3000, score: "-1.75"}
start:
  - {write: model.yaml, as: text, text: "name: checkpoint\nmodel_family: llama\n"}
save:
  - {write: "step_{step}.tmp/trainer/rank_{rank:02d}.pt", as: torch, values: {_step_nr: "{step}"}}
  - {write: "step_{step}.tmp/model/pp_00/tp_00/sdp_{rank:02d}.pt", as: torch, tensors: [decoder_frontend.embed.weight]}
  - {write: "step_{step}.tmp/optimizer/pp_00/tp_00/sdp_{rank:02d}.pt", as: torch, tensors: [state.0.exp_avg]}
  - {write: "step_{step}.tmp/data_reader/dp_{rank:02d}.pt", as: torch}
  - {rename: "step_{step}.tmp", to: "step_{step}"}
  # The files above are written in the background, so the score can also come before the rename.
  - {write: "scores/step_{step}.txt", as: text, text: "{score}\n"}
resume:
  # A directory without trainer/ is passed over as holding only a model.
  finds: {highest: "step_{step}"}
  needs: ["step_{step}"]
