image:
  # Required: where you pushed the images with `make push IMAGE=...`. No image is published.
  repository: ""
  # The Dockerfile's slim target. Left empty, it is the chart's appVersion.
  tag: ""
  # The Dockerfile's gpu target, for Jobs that have a GPU. Left empty, it is the tag above with "-gpu".
  gpuTag: ""
  pullPolicy: IfNotPresent
# Each must exist in the operator's namespace and in every namespace that has a policy.
imagePullSecrets: []

# The namespaces whose policies are served. Empty means all, with a ClusterRole; otherwise each gets a Role.
watchNamespaces: []

crds:
  # false if you apply crds/ yourself. Either way, uninstalling leaves the CRDs and every policy.
  install: true

rbac:
  # Lets those with the built-in view role read Milepost's resources, and those with edit or admin write them.
  # A policy can mount any claim and Secret of its namespace, so grant it only to those who may create pods there.
  aggregate: true

operator:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {cpu: "1", memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  priorityClassName: ""

# One for each policy.
watcher:
  resources:
    requests: {cpu: 10m, memory: 128Mi}
    limits: {cpu: "1", memory: 2Gi}

worker:
  # For policies without spec.worker.resources. Speed follows the CPU limit, also on a GPU.
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: "16", memory: 6Gi}
  # Left empty, the chart creates a class that never preempts, and ranks below pods without a class.
  priorityClassName: ""
