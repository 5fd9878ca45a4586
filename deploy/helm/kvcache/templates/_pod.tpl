{{- define "kvcache.socket" -}}/run/kvcache/kvcache.sock{{- end -}}

{{/* The image's user, and the group that may use the socket. */}}
{{- define "kvcache.id" -}}65532{{- end -}}

{{/* (list $ COMPONENT). These labels select pods, so they have no version. */}}
{{- define "kvcache.labels" -}}
app.kubernetes.io/name: kvcache
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "kvcache.image" -}}
{{- $missing := "image.repository is required: build deploy/Dockerfile and push it to your registry" -}}
image: {{ printf "%s:%s" (required $missing .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "kvcache.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
readOnlyRootFilesystem: true
{{- end -}}

{{/* What every pod has, under the user's own additions. */}}
{{- define "kvcache.pod" -}}
{{- $id := include "kvcache.id" . | int -}}
{{- $security := dict "runAsNonRoot" true "runAsUser" $id "runAsGroup" $id "fsGroup" $id "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{- /* A Service's KVCACHE_* variables would be taken for misspelt settings. */ -}}
{{- $pod := dict "enableServiceLinks" false "automountServiceAccountToken" false "securityContext" $security -}}
{{- mergeOverwrite $pod (deepCopy .) | toYaml -}}
{{- end -}}

{{/* Enough for cp or chown, and for a namespace whose quota wants them stated. */}}
{{- define "kvcache.smallResources" -}}
requests: {cpu: 100m, memory: 128Mi}
limits: {cpu: "1", memory: 128Mi}
{{- end -}}

{{- define "kvcache.socketVolume" -}}
- name: kvcache-socket
{{- if eq .Values.mode "node" }}
  hostPath: {path: {{ quote .Values.node.socketPath }}, type: DirectoryOrCreate}
{{- else }}
  emptyDir: {}
{{- end }}
{{- end -}}

{{- define "kvcache.tierVolumes" -}}
{{- with .Values.remote.volume -}}
- name: kvcache-remote
  {{- toYaml . | nindent 2 }}
{{ end -}}
{{- if .Values.disk.size -}}
- name: kvcache-disk
{{- if .Values.disk.volume }}
  {{- toYaml .Values.disk.volume | nindent 2 }}
{{- else if eq .Values.mode "node" }}
  hostPath: {path: {{ quote .Values.node.diskPath }}, type: DirectoryOrCreate}
{{- else }}
  emptyDir: {}
{{- end }}
{{- end -}}
{{- end -}}
