tool: BasicSR
source:
  repository: XPixelGroup/BasicSR
  commit: 8d56e3a
  files: [basicsr/train.py, basicsr/models/base_model.py, basicsr/models/srgan_model.py, basicsr/utils/misc.py]
settings: a GAN model with EMA (ESRGAN), save_checkpoint_freq=5000, --auto_resume
directory: experiments/<name>/
saves:
  - {step: 5000, epoch: 2}
  - {step: 10000, epoch: 4}
  - {step: 15000, epoch: 7}
start:
  - {write: train_ESRGAN_x4.yml, as: text, text: "name: ESRGAN_x4\nmodel_type: ESRGANModel\n"}
save:
  - {append: train_ESRGAN_x4_20260301_101500.log}
  - {write: "models/net_g_{step}.pth", as: torch, tensors: [params.conv_first.weight, params_ema.conv_first.weight]}
  - {write: "models/net_d_{step}.pth", as: torch, tensors: [params.conv0_0.weight]}
  - {write: "training_states/{step}.state", as: torch, tensors: [optimizers.0.state.0.exp_avg], values: {epoch: "{epoch}", iter: "{step}"}}
end:
  - {write: models/net_g_latest.pth, as: torch, tensors: [params.conv_first.weight, params_ema.conv_first.weight]}
  - {write: models/net_d_latest.pth, as: torch, tensors: [params.conv0_0.weight]}
resume:
  finds: {highest: "training_states/{step}.state"}
  needs: ["training_states/{step}.state", "models/net_g_{step}.pth", "models/net_d_{step}.pth"]
