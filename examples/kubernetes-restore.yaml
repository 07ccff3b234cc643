# Brings one checkpoint back as evaluation/checkpoint-5000 on the claim `scratch`.
apiVersion: milepost.dev/v1alpha1
kind: CheckpointRestore
metadata:
  name: llama-70b-5000
spec:
  policyName: llama-70b
  checkpoint: {step: 5000}
  target: {claimName: scratch, path: evaluation}
