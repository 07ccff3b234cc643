tool: TorchTitan
source:
  repository: pytorch/torchtitan
  commit: b5bcd76c6
  files: [torchtitan/components/checkpointer/dcp.py, torchtitan/components/checkpointer/base.py, torchtitan/trainer.py]
settings: interval=500, 2000 steps, the defaults keep_latest_k=10 and last_save_model_only, two ranks
directory: outputs/checkpoint/
saves:
  - {step: 500, last: 2000}
  - {step: 1000, last: 2000}
  - {step: 1500, last: 2000}
save:
  - {write: "step-{step}", as: dcp, tensors: [tok_embeddings.weight, optimizer.state.tok_embeddings.weight.exp_avg], values: {train_state: {step: "{step}"}}}
end:
  # This one has only the weights, yet a restart picks it as the highest step.
  - {write: "step-{last}", as: dcp, tensors: [tok_embeddings.weight]}
resume:
  finds: {highest: "step-{step}/.metadata"}
  needs: ["step-{step}"]
