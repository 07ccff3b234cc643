{{- define "milepost.name" -}}
{{- ternary .Release.Name (printf "%s-milepost" .Release.Name) (contains "milepost" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "milepost.selector" -}}
app.kubernetes.io/name: milepost
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "milepost.labels" -}}
{{ include "milepost.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "milepost.image" -}}
{{- $repository := required "set image.repository to where you pushed the images with `make push IMAGE=...`" .Values.image.repository -}}
{{- printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) -}}
{{- end -}}

{{- define "milepost.settings" -}}
image: {{ include "milepost.image" . | quote }}
{{- if .Values.image.gpuTag }}
gpuImage: {{ printf "%s:%s" .Values.image.repository .Values.image.gpuTag | quote }}
{{- else }}
gpuImage: {{ printf "%s-gpu" (include "milepost.image" .) | quote }}
{{- end }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
priorityClassName: {{ .Values.worker.priorityClassName | default (printf "%s-worker" (include "milepost.name" .)) | quote }}
workerResources: {{ toJson .Values.worker.resources }}
watcherResources: {{ toJson .Values.watcher.resources }}
sidecarResources: {{ toJson .Values.sidecar.resources }}
drainResources: {{ toJson .Values.drain.resources }}
maxWorkers: {{ toJson .Values.worker.maxPods }}
maxGpus: {{ toJson .Values.worker.maxGpus }}
perNamespace: {{ .Values.worker.perNamespace | default dict | toJson }}
namespaceCaps: {{ .Values.worker.namespaces | default dict | toJson }}
urgentQueue: {{ .Values.worker.urgentQueue | default "" | quote }}
checksAuthors: {{ toJson .Values.rbac.checkAuthors }}
namespaces: {{ toJson .Values.watchNamespaces }}
{{- end -}}

{{- /* cert-manager gets a Secret of its own, so that turning it on or off leaves no Secret with two owners. */ -}}
{{- define "milepost.webhookSecret" -}}
{{ include "milepost.name" . }}-webhook-{{ ternary "cert" "tls" .Values.webhook.certManager.enabled }}
{{- end -}}
