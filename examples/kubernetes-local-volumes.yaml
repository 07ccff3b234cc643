# Eight nodes save to their own NVMe. A sidecar in each pod drains it into the bucket.
apiVersion: milepost.dev/v1alpha1
kind: CheckpointPolicy
metadata:
  name: llama-70b-local
spec:
  source:
    podVolume: nvme
    path: llama-70b
    fetch: Own # FSDP: each rank loads the shards that it saved. With replicas or DeepSpeed, use Needed.
    keep: {last: 2}
  tiers:
    - name: durable
      s3: {bucket: checkpoints, prefix: llama-70b-local, secretName: s3-credentials}
      keep: {last: 4, everySteps: 5000}
      undo: 24h
---
apiVersion: v1
kind: Service
metadata:
  name: llama-70b-local
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: llama-70b-local}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: llama-70b-local
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimit: 100
  template:
    metadata:
      labels: {milepost.dev/policy: llama-70b-local}
    spec:
      restartPolicy: Never
      subdomain: llama-70b-local
      terminationGracePeriodSeconds: 600 # a last save, and its drain
      securityContext: {runAsUser: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: trainer
          image: REGISTRY/trainer
          command:
            - torchrun
            - --nnodes=8
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=llama-70b-local-0.llama-70b-local
            - train.py
            - --output=/nvme/llama-70b
          env:
            - name: NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
          resources:
            limits: {nvidia.com/gpu: 8}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: nvme, mountPath: /nvme}
      volumes:
        - {name: nvme, emptyDir: {}}
