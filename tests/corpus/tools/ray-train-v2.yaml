tool: Ray Train v2
source:
  package: ray==2.61.0
  files: [ray/train/v2/_internal/execution/checkpoint/checkpoint_manager.py, ray/train/v2/_internal/execution/storage.py, ray/train/v2/_internal/execution/context.py, ray/train/v2/_internal/util.py]
settings: defaults (num_to_keep=None); the files within a checkpoint and the metrics are the training function's choice
directory: <storage_path>/<name>/
saves:
  - {step: 0, name: checkpoint_2026-03-01_10-15-07.412093, first: checkpoint_2026-03-01_10-15-07.412093, prior: checkpoint_2026-03-01_10-15-07.412093}
  - {step: 1, name: checkpoint_2026-03-01_10-27-52.080417, first: checkpoint_2026-03-01_10-15-07.412093, prior: checkpoint_2026-03-01_10-15-07.412093}
  - {step: 2, name: checkpoint_2026-03-01_10-40-31.773560, first: checkpoint_2026-03-01_10-15-07.412093, prior: checkpoint_2026-03-01_10-27-52.080417}
start:
  - {write: .validate_storage_marker, as: empty}
save:
  - {write: "{name}/model.pt", as: torch, tensors: [fc.weight]}
  - {write: "{name}/optimizer.pt", as: torch, tensors: [state.0.exp_avg]}
  - {write: "{name}/extra_state.pt", as: torch, values: {epoch: "{step}"}}
  - write: checkpoint_manager_snapshot.json
    as: json
    only: [0]
    values:
      checkpoint_results:
        - {version: 0, checkpoint_dir_name: "{name}", metrics: {epoch: 0}}
      checkpoint_report_indices: [0]
      latest_checkpoint_result: {version: 0, checkpoint_dir_name: "{name}", metrics: {epoch: 0}}
      current_report_index: 1
  - write: checkpoint_manager_snapshot.json
    as: json
    only: [1]
    values:
      checkpoint_results:
        - {version: 0, checkpoint_dir_name: "{first}", metrics: {epoch: 0}}
        - {version: 0, checkpoint_dir_name: "{name}", metrics: {epoch: 1}}
      checkpoint_report_indices: [0, 1]
      latest_checkpoint_result: {version: 0, checkpoint_dir_name: "{name}", metrics: {epoch: 1}}
      current_report_index: 2
  - write: checkpoint_manager_snapshot.json
    as: json
    only: [2]
    values:
      checkpoint_results:
        - {version: 0, checkpoint_dir_name: "{first}", metrics: {epoch: 0}}
        - {version: 0, checkpoint_dir_name: "{prior}", metrics: {epoch: 1}}
        - {version: 0, checkpoint_dir_name: "{name}", metrics: {epoch: 2}}
      checkpoint_report_indices: [0, 1, 2]
      latest_checkpoint_result: {version: 0, checkpoint_dir_name: "{name}", metrics: {epoch: 2}}
      current_report_index: 3
resume:
  finds: {pointer: checkpoint_manager_snapshot.json}
  # A resume reads only the latest directory, but fails unless every directory that the snapshot lists exists.
  needs: [checkpoint_manager_snapshot.json, "{name}", "{prior}", "{first}"]
