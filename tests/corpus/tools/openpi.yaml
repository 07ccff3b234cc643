tool: openpi (Orbax)
source:
  repository: Physical-Intelligence/openpi
  commit: 15a9616
  # The layout comes from the pinned orbax-checkpoint==0.11.13.
  files: [scripts/train.py, src/openpi/training/checkpoints.py, src/openpi/training/config.py]
settings: save_interval=1000, keep_period=5000, max_to_keep=1, one process
directory: checkpoints/<config>/<experiment>/
saves:
  - {step: 4000, tmp: 4000.orbax-checkpoint-tmp-12, assets: assets.orbax-checkpoint-tmp-13, params: params.orbax-checkpoint-tmp-14, state: train_state.orbax-checkpoint-tmp-15, data: 3f9c1e7a52b84d06a1c7e90b6d2f4a83, tree: 8b20d5c4e6f1479a93c0a7d15e2b6f48, began: 1772364000000000000, ended: 1772364060000000000}
  - {step: 5000, tmp: 5000.orbax-checkpoint-tmp-16, assets: assets.orbax-checkpoint-tmp-17, params: params.orbax-checkpoint-tmp-18, state: train_state.orbax-checkpoint-tmp-19, data: c47a09e3b1d5428f86e2f3a9507cd1b6, tree: 1d6e84f0a9c3475bb2087e5fc3a49d12, began: 1772365000000000000, ended: 1772365060000000000}
  - {step: 6000, tmp: 6000.orbax-checkpoint-tmp-20, assets: assets.orbax-checkpoint-tmp-21, params: params.orbax-checkpoint-tmp-22, state: train_state.orbax-checkpoint-tmp-23, data: 72e5b8d14c0a49f3ad96015c8be7f32a, tree: e90f3a6c27d8415e8c4b1f72d0a5639b, began: 1772366000000000000, ended: 1772366060000000000}
start:
  - {write: wandb_id.txt, as: text, text: k3x9q2ab}
save:
  # The three items are written concurrently in the background.
  - {write: "{tmp}/_CHECKPOINT_METADATA", as: json, values: {init_timestamp_nsecs: "{began}", commit_timestamp_nsecs: null}}
  - {write: "{tmp}/{assets}/physical-intelligence/libero/norm_stats.json", as: json, values: {norm_stats: {state: {mean: [0.0], std: [1.0]}}}}
  - {write: "{tmp}/{params}/_sharding", as: json}
  - {write: "{tmp}/{params}/ocdbt.process_0/d/{data}", as: binary}
  - {write: "{tmp}/{params}/ocdbt.process_0/manifest.ocdbt", as: binary}
  - {write: "{tmp}/{params}/array_metadatas/process_0", as: json}
  - {write: "{tmp}/{params}/_METADATA", as: json, values: {use_zarr3: false}}
  - {write: "{tmp}/{state}/_sharding", as: json}
  - {write: "{tmp}/{state}/ocdbt.process_0/d/{data}", as: binary}
  - {write: "{tmp}/{state}/ocdbt.process_0/manifest.ocdbt", as: binary}
  - {write: "{tmp}/{state}/array_metadatas/process_0", as: json}
  - {write: "{tmp}/{state}/_METADATA", as: json, values: {use_zarr3: false}}
  - {rename: "{tmp}/{assets}", to: "{tmp}/assets"}
  - {write: "{tmp}/{params}/d/{tree}", as: binary}
  - {write: "{tmp}/{params}/manifest.ocdbt", as: binary}
  - {rename: "{tmp}/{params}", to: "{tmp}/params"}
  - {write: "{tmp}/{state}/d/{tree}", as: binary}
  - {write: "{tmp}/{state}/manifest.ocdbt", as: binary}
  - {rename: "{tmp}/{state}", to: "{tmp}/train_state"}
  - {write: "{tmp}/_CHECKPOINT_METADATA", as: json, values: {init_timestamp_nsecs: "{began}", commit_timestamp_nsecs: "{ended}"}}
  - {rename: "{tmp}", to: "{step}"}
  # A step that is a multiple of keep_period stays.
  - {remove: "{previous[step]}", only: [1]}
resume:
  finds: {highest: "{step}"}
  needs: ["{step}", wandb_id.txt]
