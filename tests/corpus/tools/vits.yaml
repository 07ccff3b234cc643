tool: VITS
source:
  repository: jaywalnut310/vits
  commit: 2e561ba
  files: [train.py, utils.py]
settings: eval_interval=1000
directory: logs/<model>/
saves:
  - {step: 0, epoch: 1}
  - {step: 1000, epoch: 6}
  - {step: 2000, epoch: 11}
start:
  - {write: config.json, as: json, values: {train: {eval_interval: 1000, epochs: 20000}}}
save:
  - {append: train.log}
  - {append: eval/events.out.tfevents.1772360100.host.4242.1}
  # The key `iteration` holds the epoch.
  - {write: "G_{step}.pth", as: torch, tensors: [model.enc_p.emb.weight, optimizer.state.0.exp_avg], values: {iteration: "{epoch}", learning_rate: 0.0002}}
  - {write: "D_{step}.pth", as: torch, tensors: [model.discriminators.0.conv_post.bias, optimizer.state.0.exp_avg], values: {iteration: "{epoch}", learning_rate: 0.0002}}
resume:
  # The highest G and the highest D are picked independently, and any error in loading them restarts the count at zero.
  finds: {highest: "G_{step}.pth"}
  needs: ["G_{step}.pth", "D_{step}.pth"]
