{{/* The folders that belong to one daemon. */}}
{{- define "kvcache.daemonMounts" -}}
- {name: kvcache-socket, mountPath: {{ include "kvcache.socket" . | dir }}}
{{- if .Values.disk.size }}
- {name: kvcache-disk, mountPath: /var/cache/kvcache}
{{- end }}
{{- end -}}

{{/* Refuses values that make the memory limit wrong, or put a password in the pod's spec. */}}
{{- define "kvcache.check" -}}
{{- range .Values.daemon.args -}}
  {{- if regexMatch "^--(dram|hbm|disk|disk-size|remote|remote-size|compression|socket|http)(=|$)" (toString .) -}}
    {{- fail (printf "daemon.args: the chart sets %s, from its own values" (regexFind "^[a-z-]+" .)) -}}
  {{- end -}}
{{- end -}}
{{- range list "requests" "limits" -}}
  {{- if dig . "memory" "" ($.Values.daemon.resources | default dict) -}}
    {{- fail "daemon.resources: memory is derived from the tiers; add to it with extraMemory" -}}
  {{- end -}}
{{- end -}}
{{- if regexMatch "://[^@]*:.*@" .Values.remote.url -}}
  {{- fail "remote.url holds a password: put it in a Secret, and name that in remote.secret" -}}
{{- end -}}
{{- if and .Values.disk.volume (not .Values.disk.size) -}}
  {{- fail "disk.volume needs disk.size" -}}
{{- end -}}
{{- if .Values.remote.url | trim | lower | hasPrefix "file:" -}}
  {{- fail "remote.url: for a shared folder, give remote.volume and remote.size instead" -}}
{{- end -}}
{{- if and .Values.remote.url .Values.remote.volume -}}
  {{- fail "there is one remote tier: give remote.url or remote.volume, but not both" -}}
{{- end -}}
{{- if ne (empty .Values.remote.volume) (empty .Values.remote.size) -}}
  {{- fail "remote.volume and remote.size go together" -}}
{{- end -}}
{{- end -}}

{{/* The daemon's container, in either mode. */}}
{{- define "kvcache.daemon" -}}
{{- include "kvcache.check" . -}}
{{- $memory := dict "memory" (include "kvcache.memory" .) -}}
name: kvcache
{{ include "kvcache.image" . }}
command: [kvcache, serve]
args:
  - --socket-group={{ include "kvcache.id" . }}
  - {{ printf "--http=%s:%d" .Values.http.address (int .Values.http.port) | quote }}
  - --dram={{ include "kvcache.tierBytes" (list "dram" .Values.dram) }}B
  {{- with .Values.hbm }}
  - --hbm={{ include "kvcache.tierBytes" (list "hbm" .) }}B
  {{- end }}
  {{- with .Values.disk.size }}
  - --disk=/var/cache/kvcache
  - --disk-size={{ include "kvcache.tierBytes" (list "disk.size" .) }}B
  {{- end }}
  {{- with .Values.remote.url }}
  - {{ printf "--remote=%s" . | quote }}
  {{- end }}
  {{- with .Values.remote.size }}
  - --remote=file:///mnt/shared
  - --remote-size={{ include "kvcache.tierBytes" (list "remote.size" .) }}B
  {{- end }}
  {{- /* YAML reads a bare on or off as a boolean. */}}
  {{- with get (dict "on" "on" "true" "on" "off" "off" "false" "off") (toString .Values.compression) }}
  - --compression={{ . }}
  {{- end }}
  {{- range .Values.daemon.args }}
  - {{ quote . }}
  {{- end }}
env:
  # This is a variable and not a flag, so that `kubectl exec ... kvcache status` finds it too.
  - {name: KVCACHE_SOCKET, value: {{ include "kvcache.socket" . }}}
  {{- if or .Values.remote.url .Values.remote.volume }}
  # On a node with many cores, each of the remote tier's threads would keep freed buffers of its own.
  - {name: MALLOC_ARENA_MAX, value: "2"}
  {{- end }}
  {{- with .Values.http.tokenSecret }}
  - name: KVCACHE_HTTP_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: token}
  {{- end }}
  {{- with .Values.daemon.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .Values.remote.secret }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
ports:
  - {name: kvcache-http, containerPort: {{ .Values.http.port }}}
startupProbe:
  httpGet: {path: /readyz, port: {{ .Values.http.port }}}
  periodSeconds: 1
  failureThreshold: 300
# The probe allows several failures, since a restart empties the pool.
livenessProbe:
  httpGet: {path: /healthz, port: {{ .Values.http.port }}}
  timeoutSeconds: 5
  failureThreshold: 6
resources:
  {{- mergeOverwrite (deepCopy (.Values.daemon.resources | default dict)) (dict "requests" $memory "limits" $memory) | toYaml | nindent 2 }}
securityContext:
  {{- $security := include "kvcache.unprivileged" . | fromYaml }}
  {{- if .Values.numa }}
  {{- /* The seccomp profiles of containerd and Docker allow mbind only with this capability. */}}
  {{- $_ := set $security.capabilities "add" (list "SYS_NICE") }}
  {{- end }}
  {{- toYaml $security | nindent 2 }}
  runAsUser: {{ include "kvcache.id" . }}
  runAsGroup: {{ include "kvcache.id" . }}
volumeMounts:
  {{- include "kvcache.daemonMounts" . | nindent 2 }}
  {{- if .Values.remote.volume }}
  - {name: kvcache-remote, mountPath: /mnt/shared}
  {{- end }}
{{- end -}}
