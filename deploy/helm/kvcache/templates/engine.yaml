{{- $engine := .Values.engine }}
{{- $hosts := int $engine.hosts | max 1 | int }}
{{- $isSidecar := eq .Values.mode "sidecar" }}
{{- if and $isSidecar (not $engine.model) }}
  {{- fail "engine.model is required in sidecar mode" }}
{{- end }}
{{- if $engine.model }}
{{- if and (eq $engine.kind "sglang") (hasPrefix "vllm/" $engine.image) }}
  {{- fail "engine.kind is sglang, so set engine.image to an image of SGLang 1.0" }}
{{- end }}
{{- if and (eq $engine.kind "sglang") (gt $hosts 1) }}
  {{- fail "engine.hosts: only vLLM can span hosts" }}
{{- end }}
{{- $sharesDisk := and $isSidecar (or (hasKey .Values.disk.volume "persistentVolumeClaim") (hasKey .Values.disk.volume "hostPath")) }}
{{- if and $sharesDisk (gt (mul $hosts $engine.replicas) 1) }}
  {{- fail "disk.volume: several pods cannot share a disk tier; use an `ephemeral` volume, or mode=node" }}
{{- end }}
{{- range $engine.args }}
  {{- $flag := toString . | replace "_" "-" }}
  {{- if and (gt $hosts 1) (regexMatch "^(--(nnodes|node-rank|master-addr|headless)|-n|-r)(=|$)" $flag) }}
    {{- fail (printf "engine.args: the chart sets %s, from engine.hosts" (regexFind "^[a-z-]+" $flag)) }}
  {{- end }}
{{- end }}
{{- /* An engine that spans hosts has a StatefulSet for each rank. Pods of one ordinal are a replica. */}}
{{- range $rank := until $hosts }}
{{- $name := include "kvcache.engineName" (list $ $rank) }}
{{- $labels := include "kvcache.engineLabels" (list $ $rank) }}
{{- if and (gt $hosts 1) (gt (len $name) 52) }}
  {{- fail (printf "%s is too long for a StatefulSet, whose name has at most 52 characters: shorten the release's name" $name) }}
{{- end }}
---
apiVersion: apps/v1
kind: {{ ternary "StatefulSet" "Deployment" (gt $hosts 1) }}
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $engine.replicas }}
  {{- if gt $hosts 1 }}
  serviceName: {{ $.Release.Name }}-hosts
  podManagementPolicy: Parallel
  {{- else }}
  progressDeadlineSeconds: 3600
  {{- if $sharesDisk }}
  # The old pod must let go of the disk tier before the new one can start.
  strategy: {type: Recreate}
  {{- end }}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec: {{- include "kvcache.engine" (list $ $rank) | nindent 6 }}
{{- end }}
{{- end }}
