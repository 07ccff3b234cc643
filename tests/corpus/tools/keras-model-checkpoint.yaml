tool: Keras ModelCheckpoint
source:
  package: keras==3.16.0
  files: [keras/src/callbacks/model_checkpoint.py, keras/src/saving/saving_lib.py]
settings: save_weights_only=True, with the epoch and the validation loss in filepath
directory: <the directory of filepath>/
saves:
  - {step: 1, loss: "0.52"}
  - {step: 2, loss: "0.41"}
  - {step: 3, loss: "0.44"}
save:
  # The file has the variables of a compiled model's optimizer, and no epoch.
  - {write: "{step:02d}-{loss}.weights.h5", as: hdf5, tensors: [layers.dense.vars.0, optimizer.vars.2]}
resume:
  finds: {argument: "{step:02d}-{loss}.weights.h5"}
  needs: ["{step:02d}-{loss}.weights.h5"]
