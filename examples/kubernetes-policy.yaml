# Looks after a Hugging Face Trainer or TorchTitan run that saves to the claim `training`.
#   kubectl create secret generic s3-credentials --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: milepost.dev/v1alpha1
kind: CheckpointPolicy
metadata:
  name: llama-70b
spec:
  source:
    claimName: training
    path: runs/llama-70b
    keep: {last: 2}
  tiers:
    - name: fast
      claimName: scratch
      path: milepost/llama-70b
      keep: {last: 6}
    - name: durable
      s3: {bucket: checkpoints, prefix: llama-70b, secretName: s3-credentials}
      verify: {every: 7d}
      undo: 24h # `milepost undelete` can bring back what is pruned here
      keep:
        last: 2
        within: 24h
        everySteps: 5000
        daily: 14
        best: {metric: eval_loss, mode: min, count: 2}
        abandoned: 72h
  worker:
    runAsUser: 1000 # the trainer's
