{{- if eq .Values.mode "node" }}
{{- $labels := include "kvcache.labels" (list . "daemon") }}
{{- $id := include "kvcache.id" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  # A node must never run two daemons: they would need the same socket, and twice the memory.
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "kvcache.pod" .Values.node.pod | nindent 6 }}
      initContainers:
        # The kubelet makes a hostPath for root, and fsGroup does not apply to one.
        - name: own-folders
          {{- include "kvcache.image" . | nindent 10 }}
          command:
            - chown
            - "{{ $id }}:{{ $id }}"
            {{- range include "kvcache.daemonMounts" . | fromYamlArray }}
            - {{ .mountPath }}
            {{- end }}
          resources: {{- include "kvcache.smallResources" . | nindent 12 }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
            readOnlyRootFilesystem: true
          volumeMounts: {{- include "kvcache.daemonMounts" . | nindent 12 }}
      containers:
        - {{ include "kvcache.daemon" . | indent 10 | trim }}
          readinessProbe:
            httpGet: {path: /readyz, port: {{ .Values.http.port }}}
            timeoutSeconds: 5
      volumes:
        {{- include "kvcache.socketVolume" . | nindent 8 }}
        {{- include "kvcache.tierVolumes" . | nindent 8 }}
{{- end }}
