# Health checks for Argo CD:
#   kubectl patch configmap argocd-cm --namespace argocd --patch-file examples/argocd-cm.yaml
data:
  resource.customizations.health.milepost.dev_CheckpointPolicy: &health |
    local health = {status = "Progressing", message = "Milepost has not seen this generation yet"}
    for _, condition in ipairs((obj.status or {}).conditions or {}) do
      if condition.observedGeneration == obj.metadata.generation then
        if condition.reason == "NotProtected" then
          return {status = "Degraded", message = condition.message}
        end
        local status = ({Ready = "Healthy", Stalled = "Degraded", Reconciling = "Progressing"})[condition.type]
        if status and condition.status == "True" then
          health = {status = status, message = condition.message}
        end
      end
    end
    return health
  resource.customizations.health.milepost.dev_CheckpointRestore: *health
