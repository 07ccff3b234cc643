{{- if not .Values.worker.priorityClassName }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "milepost.name" . }}-worker
  labels: {{- include "milepost.labels" . | nindent 4 }}
description: Milepost's workers never preempt training, and any training pod may preempt them.
value: -1
preemptionPolicy: Never
{{- end }}
