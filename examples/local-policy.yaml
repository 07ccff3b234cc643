# For `milepost sync -f`, without Kubernetes. Paths are relative to this file.
apiVersion: milepost.dev/v1alpha1
kind: CheckpointPolicy
metadata:
  name: fine-tune
spec:
  source:
    path: output
    settle: 30s
    keep: {last: 2}
  tiers:
    - name: archive
      path: archive
      undo: 24h # `milepost undelete` can bring back what is pruned here
      keep:
        last: 5
        everySteps: 1000
