tool: TensorFlow CheckpointManager
source:
  package: tensorflow-cpu==2.22.1
  # The order within a bundle is from stored copies of core/util/tensor_bundle/tensor_bundle.cc of other versions.
  files: [tensorflow/python/checkpoint/checkpoint_management.py, tensorflow/python/checkpoint/functional_saver.py, tensorflow/python/lib/io/file_io.py]
settings: max_to_keep=2, one device; the number counts saves, as it does by default
directory: <directory>/
saves:
  - {step: 1, id: 3f9c1e7a52b84d06a1c7e90b6d2f4a83, id2: 8b20d5c4e6f1479a93c0a7d15e2b6f48, before: "all_model_checkpoint_paths: \"ckpt-1\"\nall_model_checkpoint_timestamps: 1772360107.4\n", after: "all_model_checkpoint_paths: \"ckpt-1\"\nall_model_checkpoint_timestamps: 1772360107.4\n"}
  - {step: 2, id: c47a09e3b1d5428f86e2f3a9507cd1b6, id2: 1d6e84f0a9c3475bb2087e5fc3a49d12, before: "all_model_checkpoint_paths: \"ckpt-1\"\nall_model_checkpoint_paths: \"ckpt-2\"\nall_model_checkpoint_timestamps: 1772360107.4\nall_model_checkpoint_timestamps: 1772360872.1\n", after: "all_model_checkpoint_paths: \"ckpt-1\"\nall_model_checkpoint_paths: \"ckpt-2\"\nall_model_checkpoint_timestamps: 1772360107.4\nall_model_checkpoint_timestamps: 1772360872.1\n"}
  - {step: 3, id: 72e5b8d14c0a49f3ad96015c8be7f32a, id2: e90f3a6c27d8415e8c4b1f72d0a5639b, before: "all_model_checkpoint_paths: \"ckpt-1\"\nall_model_checkpoint_paths: \"ckpt-2\"\nall_model_checkpoint_paths: \"ckpt-3\"\nall_model_checkpoint_timestamps: 1772360107.4\nall_model_checkpoint_timestamps: 1772360872.1\nall_model_checkpoint_timestamps: 1772361631.8\n", after: "all_model_checkpoint_paths: \"ckpt-2\"\nall_model_checkpoint_paths: \"ckpt-3\"\nall_model_checkpoint_timestamps: 1772360872.1\nall_model_checkpoint_timestamps: 1772361631.8\n"}
save:
  - {write: "ckpt-{step}_temp/part-00000-of-00001.data-00000-of-00001.tempstate8417305529164073311", as: binary}
  - {rename: "ckpt-{step}_temp/part-00000-of-00001.data-00000-of-00001.tempstate8417305529164073311", to: "ckpt-{step}_temp/part-00000-of-00001.data-00000-of-00001"}
  - {write: "ckpt-{step}_temp/part-00000-of-00001.index.tempstate1293847705512368842", as: binary}
  - {rename: "ckpt-{step}_temp/part-00000-of-00001.index.tempstate1293847705512368842", to: "ckpt-{step}_temp/part-00000-of-00001.index"}
  - {rename: "ckpt-{step}_temp/part-00000-of-00001.data-00000-of-00001", to: "ckpt-{step}.data-00000-of-00001"}
  - {write: "ckpt-{step}.index", as: binary}
  - {remove: "ckpt-{step}_temp"}
  - {write: "checkpoint.tmp{id}", as: text, text: "model_checkpoint_path: \"ckpt-{step}\"\n{before}last_preserved_timestamp: 1772360000.0\n"}
  - {rename: "checkpoint.tmp{id}", to: checkpoint}
  - {remove: ckpt-1.index, only: [2]}
  - {remove: ckpt-1.data-00000-of-00001, only: [2]}
  - {write: "checkpoint.tmp{id2}", as: text, text: "model_checkpoint_path: \"ckpt-{step}\"\n{after}last_preserved_timestamp: 1772360000.0\n"}
  - {rename: "checkpoint.tmp{id2}", to: checkpoint}
resume:
  # The pointer names a prefix that is no file, and lists the older saves too.
  finds: {pointer: checkpoint}
  needs: [checkpoint, "ckpt-{step}.index", "ckpt-{step}.data-00000-of-00001"]
