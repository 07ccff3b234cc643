def policy_document(spec, name="run"):
    return {"apiVersion": "milepost.dev/v1alpha1", "kind": "CheckpointPolicy", "metadata": {"name": name}, "spec": spec}
