# Exports each checkpoint of a Hugging Face Trainer run, scores it on a held-out text, and keeps the best three.
# The trainer must save its tokenizer, as it does if it is given one. Otherwise set `export.config`.
apiVersion: milepost.dev/v1alpha1
kind: CheckpointPolicy
metadata:
  name: fine-tune
spec:
  source:
    claimName: training
    path: runs/fine-tune
    keep: {last: 1}
  tiers:
    - name: durable
      s3: {bucket: checkpoints, prefix: fine-tune, secretName: s3-credentials}
      keep:
        last: 1
        best: {metric: perplexity, mode: min, count: 3}
  onCheckpoint:
    export: {}
    maxConcurrent: 2
    timeout: 1h
    jobTemplate:
      spec:
        template:
          spec:
            securityContext: {runAsUser: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
            containers:
              - name: evaluate
                image: REGISTRY/trainer # any image with torch and Transformers
                command: [python, /script/perplexity.py, /data/held-out.txt]
                env: [{name: HOME, value: /tmp}, {name: USER, value: evaluator}]
                resources:
                  limits: {nvidia.com/gpu: 1}
                securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
                volumeMounts:
                  - {name: script, mountPath: /script}
                  - {name: data, mountPath: /data, readOnly: true}
            volumes:
              - name: script
                configMap: {name: perplexity}
              - name: data
                persistentVolumeClaim: {claimName: data}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: perplexity
data:
  perplexity.py: |
    import json
    import math
    import os
    import sys
    from pathlib import Path

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    directory = os.environ["MILEPOST_CHECKPOINT_PATH"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(directory).to(device).eval()
    tokens = AutoTokenizer.from_pretrained(directory)(Path(sys.argv[1]).read_text(), return_tensors="pt").input_ids

    loss, predictions = 0.0, 0
    with torch.no_grad():
        for window in tokens.to(device).split(min(model.config.max_position_embeddings, 2048), dim=1):
            if count := window.shape[1] - 1:
                loss += model(window, labels=window).loss.item() * count
                predictions += count

    scores = json.dumps({"perplexity": math.exp(loss / predictions)})
    print(f"step {os.environ['MILEPOST_CHECKPOINT_STEP']}: {scores}")
    Path(os.environ["MILEPOST_METRICS_FILE"]).write_text(scores)
