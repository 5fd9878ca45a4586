{{/* (list $ RANK). The name of the workload that has this host of every replica. */}}
{{- define "kvcache.engineName" -}}
{{ (first .).Release.Name }}-{{ (first .).Values.engine.kind }}{{ with last . }}-host{{ . }}{{ end }}
{{- end -}}

{{/* (list $ RANK). The labels of that workload's pods. */}}
{{- define "kvcache.engineLabels" -}}
{{ include "kvcache.labels" (list (first .) "engine") }}
{{- if gt (int (first .).Values.engine.hosts) 1 }}
kvcache/node-rank: {{ last . | quote }}
{{- end }}
{{- end -}}

{{/*
(list $ STATUS). Asks for the health of the replica's first host, since an httpGet cannot look up a
pod's name. It exits with STATUS if the network or DNS gives no answer.
*/}}
{{- define "kvcache.masterProbe" -}}
exec:
  command:
    - python3
    - -c
    - |
      import http.client, os, threading
      unknown = {{ last . }}
      threading.Timer(5, os._exit, [unknown]).start()
      master = http.client.HTTPConnection(os.environ["MASTER_HOST"], {{ (first .).Values.engine.port }})
      try:
          master.request("GET", "/health")
          os._exit(master.getresponse().status != 200)
      except OSError as error:
          print(error, flush=True)
          os._exit(1 if isinstance(error, ConnectionError) else unknown)
timeoutSeconds: 20
{{- end -}}

{{/* (list $ RANK). The spec of the pod for this host of a replica. */}}
{{- define "kvcache.engine" -}}
{{- $rank := last . -}}
{{- with first . -}}
{{- $spansHosts := gt (int .Values.engine.hosts) 1 -}}
{{- $engine := .Values.engine -}}
{{- $isSidecar := eq .Values.mode "sidecar" -}}
{{- $socket := include "kvcache.socket" . -}}
{{- $settings := merge (dict "socket" $socket) $engine.connector -}}
{{- $transfer := dict "kv_connector" "KVCacheConnector" "kv_connector_module_path" "kvcache_connector" "kv_role" "kv_both" "kv_load_failure_policy" "recompute" "kv_connector_extra_config" $settings -}}
{{- $linker := dict "linker" "KVCacheLinker" "linker_module_path" "kvcache_connector" "prefetch_policy" "wait_complete" "linker_extra_config" $settings -}}
{{- $isSglang := eq $engine.kind "sglang" -}}
{{- /* SGLang's /health runs the model, so a busy engine can be slow to answer it. */ -}}
{{- $ready := ternary "/ready" "/health" $isSglang -}}
{{- include "kvcache.pod" $engine.pod }}
initContainers:
  - name: connector
    {{- include "kvcache.image" . | nindent 4 }}
    command: [cp, -R, /opt/kvcache/python/., /connector]
    resources: {{- include "kvcache.smallResources" . | nindent 6 }}
    securityContext: {{- include "kvcache.unprivileged" . | nindent 6 }}
    volumeMounts:
      - {name: kvcache-connector, mountPath: /connector}
  {{- if $isSidecar }}
  # No readiness probe: a slow cache must not take the engine out of service.
  - {{ include "kvcache.daemon" . | indent 4 | trim }}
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
      {{- if $spansHosts }}
      - --distributed-executor-backend=mp
      - --nnodes={{ $engine.hosts }}
      - --node-rank={{ $rank }}
      - --master-addr=$(MASTER_HOST)
      {{- end }}
      {{- if $rank }}
      - --headless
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
      {{- if $spansHosts }}
      - {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      - name: REPLICA_INDEX
        valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
      - name: MASTER_HOST
        value: {{ include "kvcache.engineName" (list . 0) }}-$(REPLICA_INDEX).{{ .Release.Name }}-hosts
      {{- end }}
      {{- with $engine.env }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    workingDir: /home/{{ $engine.kind }}
    {{- if $rank }}
    {{- /* A headless vLLM has no port, and does not exit when the first host's does. */}}
    startupProbe:
      {{- include "kvcache.masterProbe" (list . 1) | nindent 6 }}
      periodSeconds: 5
      failureThreshold: 720
    livenessProbe:
      {{- include "kvcache.masterProbe" (list . 0) | nindent 6 }}
    {{- else }}
    ports:
      - {name: http, containerPort: {{ $engine.port }}}
    startupProbe:
      httpGet: {path: /health, port: {{ $engine.port }}}
      periodSeconds: 5
      failureThreshold: 720
    readinessProbe:
      httpGet: {path: {{ $ready }}, port: {{ $engine.port }}}
      timeoutSeconds: 5
    {{- end }}
    resources: {{- toYaml $engine.resources | nindent 6 }}
    securityContext:
      {{- $security := omit (include "kvcache.unprivileged" . | fromYaml) "readOnlyRootFilesystem" }}
      {{- /* vLLM's image expects this user. The pod's fsGroup lets it use the socket. */}}
      {{- $security = merge $security (dict "runAsUser" 2000 "runAsGroup" 0) }}
      {{- mergeOverwrite $security $engine.securityContext | toYaml | nindent 6 }}
    volumeMounts:
      - {name: kvcache-socket, mountPath: {{ dir $socket }}, readOnly: true}
      - {name: kvcache-connector, mountPath: /opt/kvcache/python, readOnly: true}
      - {name: home, mountPath: /home/{{ $engine.kind }} }
      {{- if $engine.shm }}
      - {name: shm, mountPath: /dev/shm}
      {{- end }}
      {{- with $engine.volumeMounts }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
volumes:
  {{- include "kvcache.socketVolume" . | nindent 2 }}
  {{- if $isSidecar }}
  {{- include "kvcache.tierVolumes" . | nindent 2 }}
  {{- end }}
  - {name: kvcache-connector, emptyDir: {}}
  - name: home
    {{- $engine.home | default (dict "emptyDir" dict) | toYaml | nindent 4 }}
  {{- with $engine.shm }}
  - name: shm
    emptyDir: {medium: Memory, sizeLimit: {{ include "kvcache.bytes" (list "engine.shm" .) | quote }}}
  {{- end }}
  {{- with $engine.volumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}
{{- end -}}
