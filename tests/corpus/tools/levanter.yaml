tool: Levanter
source:
  repository: stanford-crfm/levanter
  commit: 9263f81e
  # The arrays are written by jax/experimental/array_serialization, read in jax==0.6.2.
  files: [src/levanter/checkpoint.py, src/levanter/tensorstore_serialization.py, src/levanter/trainer_state.py]
settings: defaults (a temporary save every 15 minutes, a permanent one every 10000 steps)
directory: checkpoints/<run id>/
saves:
  - {step: 9412, time: "2026-03-01T10:15:07.412093", temporary: true}
  - {step: 10000, time: "2026-03-01T10:24:52.080417", temporary: false}
  - {step: 10903, time: "2026-03-01T10:39:53.773560", temporary: true}
save:
  # Each array of the state is a Zarr directory, and all are written concurrently in the background.
  - {write: "step-{step}/step/.zarray", as: json, values: {zarr_format: 2, shape: []}}
  - {write: "step-{step}/step/0", as: binary}
  - {write: "step-{step}/model/embeddings/token_embeddings/weight/.zarray", as: json, values: {zarr_format: 2, shape: [50257, 768]}}
  - {write: "step-{step}/model/embeddings/token_embeddings/weight/0.0", as: binary}
  - {write: "step-{step}/model/embeddings/token_embeddings/weight/0.1", as: binary}
  - {write: "step-{step}/opt_state/inner_state/1/mu/embeddings/token_embeddings/weight/.zarray", as: json, values: {zarr_format: 2, shape: [50257, 768]}}
  - {write: "step-{step}/opt_state/inner_state/1/mu/embeddings/token_embeddings/weight/0.0", as: binary}
  - {write: "step-{step}/opt_state/inner_state/1/mu/embeddings/token_embeddings/weight/0.1", as: binary}
  - {write: "step-{step}/training_key/.zarray", as: json, values: {zarr_format: 2, shape: [2]}}
  - {write: "step-{step}/training_key/0", as: binary}
  - {write: "step-{step}/metadata.json", as: json, values: {step: "{step}", timestamp: "{time}", is_temporary: "{temporary}"}}
  # Only a temporary save is removed.
  - {remove: "step-{previous[step]}", only: [1]}
resume:
  # Only directories with a metadata.json count, ordered by the timestamp in it and then by step.
  finds: {highest: "step-{step}/metadata.json"}
  needs: ["step-{step}"]
