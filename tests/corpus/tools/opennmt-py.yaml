tool: OpenNMT-py
source:
  package: OpenNMT-py==3.5.1
  files: [onmt/models/model_saver.py, onmt/utils/optimizers.py, onmt/opts.py]
settings: save_model=<directory>/model, Adam, defaults otherwise (save_checkpoint_steps=5000, keep_checkpoint=-1)
directory: <the directory of save_model>/
saves:
  - {step: 5000, next: 5001}
  - {step: 10000, next: 10001}
  - {step: 15000, next: 15001}
save:
  # The vocabulary and the options are in the file too.
  - {write: "model_step_{step}.pt", as: torch, tensors: [generator.weight, optim.optimizer.state.0.exp_avg], values: {optim: {training_step: "{next}", decay_step: "{next}"}}}
resume:
  finds: {argument: "model_step_{step}.pt"}
  needs: ["model_step_{step}.pt"]
