# The Service is headless, so that each daemon is scraped separately.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{- include "kvcache.labels" (list . "daemon") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kvcache.labels" (list . (ternary "daemon" "engine" (eq .Values.mode "node"))) | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.http.port }}}
{{- if .Values.engine.model }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-{{ .Values.engine.kind }}
  labels: {{- include "kvcache.labels" (list . "engine") | nindent 4 }}
spec:
  selector: {{- include "kvcache.engineLabels" (list . 0) | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.engine.port }}}
{{- if gt (int .Values.engine.hosts) 1 }}
---
# This gives each pod a DNS name. The hosts must find each other before any of them is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-hosts
  labels: {{- include "kvcache.labels" (list . "engine") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kvcache.labels" (list . "engine") | nindent 4 }}
{{- end }}
{{- end }}
