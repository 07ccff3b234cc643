tool: ESPnet2
source:
  package: espnet==202611
  files: [espnet2/train/trainer.py, espnet2/train/reporter.py, espnet2/tasks/abs_task.py, espnet2/main_funcs/average_nbest_models.py]
settings: resume=true, best_model_criterion=valid/acc/max; the ten best epochs are kept, so none is removed within three saves
directory: exp/asr_<tag>/
saves:
  - {step: 1}
  - {step: 2}
  - {step: 3}
start:
  - {write: config.yaml, as: text, text: "resume: true\nkeep_nbest_models: 10\n"}
save:
  - {append: train.log}
  - {write: images/loss.png, as: binary}
  - {write: checkpoint.pth, as: torch, tensors: [model.ctc.ctc_lo.weight, optimizers.0.state.0.exp_avg], values: {reporter: {epoch: "{step}"}}}
  - {write: "{step}epoch.pth", as: torch, tensors: [ctc.ctc_lo.weight]}
  - {remove: latest.pth}
  - {link: latest.pth, to: "{step}epoch.pth"}
  - {link: valid.acc.best.pth, to: "{step}epoch.pth", only: [0, 1]}
end:
  - {link: valid.acc.ave_1best.pth, to: 2epoch.pth}
  - {link: valid.acc.ave.pth, to: valid.acc.ave_1best.pth}
resume:
  # With ten epochs or more, the end of training also loads the ten best epoch files to average them.
  finds: {fixed: checkpoint.pth}
  needs: [checkpoint.pth]
