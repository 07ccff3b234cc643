tool: StyleGAN3
source:
  repository: NVlabs/stylegan3
  commit: c233a91
  files: [train.py, training/training_loop.py]
settings: defaults (--tick 4, --snap 50); the number counts thousands of images
directory: <outdir>/<number>-<description>/
saves:
  - {step: 0}
  - {step: 200}
  - {step: 400}
start:
  - {write: training_options.json, as: json, values: {total_kimg: 25000, network_snapshot_ticks: 50, run_dir: "{root}"}}
  - {write: reals.png, as: binary}
  - {write: fakes_init.png, as: binary}
save:
  - {append: log.txt}
  - {write: "fakes{step:06d}.png", as: binary}
  # The snapshot holds pickled modules, and neither an optimizer nor a step.
  - {write: "network-snapshot-{step:06d}.pkl", as: pickle, tensors: [G.mapping.fc0.weight, G_ema.mapping.fc0.weight]}
  - {append: metric-fid50k_full.jsonl}
  - {append: stats.jsonl}
resume:
  # A resumed run writes to a new directory and counts from zero.
  finds: {argument: "network-snapshot-{step:06d}.pkl"}
  needs: ["network-snapshot-{step:06d}.pkl"]
