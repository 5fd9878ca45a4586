{{- $engine := .Values.engine }}
{{- $isSidecar := eq .Values.mode "sidecar" }}
{{- if and $isSidecar (not $engine.model) }}
  {{- fail "engine.model is required in sidecar mode" }}
{{- end }}
{{- if $engine.model }}
{{- $labels := include "kvcache.labels" (list . "engine") }}
{{- $socket := include "kvcache.socket" . }}
{{- $settings := merge (dict "socket" $socket) $engine.connector }}
{{- $transfer := dict "kv_connector" "KVCacheConnector" "kv_connector_module_path" "kvcache_connector" "kv_role" "kv_both" "kv_load_failure_policy" "recompute" "kv_connector_extra_config" $settings }}
{{- $linker := dict "linker" "KVCacheLinker" "linker_module_path" "kvcache_connector" "prefetch_policy" "wait_complete" "linker_extra_config" $settings }}
{{- $isSglang := eq $engine.kind "sglang" }}
{{- if and $isSglang (hasPrefix "vllm/" $engine.image) }}
  {{- fail "engine.kind is sglang, so set engine.image to an image of SGLang 1.0" }}
{{- end }}
{{- /* SGLang's /health runs the model, so a busy engine can be slow to answer it. */}}
{{- $ready := ternary "/ready" "/health" $isSglang }}
{{- $sharesDisk := and $isSidecar (or (hasKey .Values.disk.volume "persistentVolumeClaim") (hasKey .Values.disk.volume "hostPath")) }}
{{- if and $sharesDisk (gt (int $engine.replicas) 1) }}
  {{- fail "disk.volume: replicas cannot share a disk tier; use an `ephemeral` volume, or mode=node" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-{{ $engine.kind }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $engine.replicas }}
  {{- if $sharesDisk }}
  # The old pod must let go of the disk tier before the new one can start.
  strategy: {type: Recreate}
  {{- end }}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "kvcache.pod" $engine.pod | nindent 6 }}
      initContainers:
        - name: connector
          {{- include "kvcache.image" . | nindent 10 }}
          command: [cp, -R, /opt/kvcache/python/., /connector]
          resources: {{- include "kvcache.smallResources" . | nindent 12 }}
          securityContext: {{- include "kvcache.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: kvcache-connector, mountPath: /connector}
        {{- if $isSidecar }}
        # No readiness probe: a slow cache must not take the engine out of service.
        - {{ include "kvcache.daemon" . | indent 10 | trim }}
          restartPolicy: Always
        {{- end }}
      containers:
        - name: {{ $engine.kind }}
          image: {{ quote $engine.image }}
          command: [{{ $engine.kind }}, serve]
          args:
            - {{ quote $engine.model }}
            - --port={{ $engine.port }}
            {{- if $isSglang }}
            - --host=0.0.0.0
            - --enable-unified-cache-external-linker
            - --unified-cache-external-linker-backend=dynamic
            - {{ printf "--unified-cache-external-linker-config=%s" (toJson $linker) | quote }}
            {{- else }}
            - {{ printf "--kv-transfer-config=%s" (toJson $transfer) | quote }}
            {{- end }}
            {{- range $engine.args }}
            {{- /* YAML's numbers arrive as floats, and a million would print as 1e+06. */}}
            - {{ ternary . (toJson .) (kindIs "string" .) | quote }}
            {{- end }}
          env:
            - {name: PYTHONPATH, value: /opt/kvcache/python}
            - {name: HOME, value: /home/{{ $engine.kind }} }
            # torch asks for the user's name, which an image's /etc/passwd may lack.
            - {name: USER, value: {{ $engine.kind }} }
            {{- with $engine.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          workingDir: /home/{{ $engine.kind }}
          ports:
            - {name: http, containerPort: {{ $engine.port }}}
          startupProbe:
            httpGet: {path: /health, port: {{ $engine.port }}}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: {{ $ready }}, port: {{ $engine.port }}}
            timeoutSeconds: 5
          resources: {{- toYaml $engine.resources | nindent 12 }}
          securityContext:
            {{- $security := omit (include "kvcache.unprivileged" . | fromYaml) "readOnlyRootFilesystem" }}
            {{- /* vLLM's image expects this user. The pod's fsGroup lets it use the socket. */}}
            {{- $security = merge $security (dict "runAsUser" 2000 "runAsGroup" 0) }}
            {{- mergeOverwrite $security $engine.securityContext | toYaml | nindent 12 }}
          volumeMounts:
            - {name: kvcache-socket, mountPath: {{ dir $socket }}, readOnly: true}
            - {name: kvcache-connector, mountPath: /opt/kvcache/python, readOnly: true}
            - {name: home, mountPath: /home/{{ $engine.kind }} }
            {{- if $engine.shm }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- with $engine.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "kvcache.socketVolume" . | nindent 8 }}
        {{- if $isSidecar }}
        {{- include "kvcache.tierVolumes" . | nindent 8 }}
        {{- end }}
        - {name: kvcache-connector, emptyDir: {}}
        - name: home
          {{- $engine.home | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- with $engine.shm }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ include "kvcache.bytes" (list "engine.shm" .) | quote }}}
        {{- end }}
        {{- with $engine.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
