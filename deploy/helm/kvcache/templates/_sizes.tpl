{{/* (list NAME SIZE) in bytes, by the rules of kvcache/core/src/size.rs, not Kubernetes'. */}}
{{- define "kvcache.bytes" -}}
{{- $name := first . -}}
{{- $given := last . | toString -}}
{{- $text := $given | trim | lower -}}
{{- if not (regexMatch `^([0-9]+\.?[0-9]*|\.[0-9]+) *(b|[kmgtp]i?b?)$` $text) -}}
  {{- fail (printf "%s: %q is not a size: write a number and a unit, such as 64GiB or 1.5TiB" $name $given) -}}
{{- end -}}
{{- $unit := regexFind "[a-z]+" $text -}}
{{- $bytes := regexFind "[0-9.]+" $text | float64 -}}
{{- range until (get (dict "b" 0 "k" 1 "m" 2 "g" 3 "t" 4 "p" 5) (trunc 1 $unit)) -}}
  {{- $bytes = mulf $bytes (ternary 1000 1024 (regexMatch "^.b$" $unit)) -}}
{{- end -}}
{{- if or (lt $bytes 1.0) (gt $bytes 9007199254740992.0) -}}
  {{- fail (printf "%s: %q is out of range" $name $given) -}}
{{- end -}}
{{- int64 $bytes -}}
{{- end -}}

{{/* The same for a tier, whose least size is 64 KiB. */}}
{{- define "kvcache.tierBytes" -}}
{{- $bytes := include "kvcache.bytes" . -}}
{{- if lt (int64 $bytes) 65536 -}}
  {{- fail (printf "%s: %q is less than 64KiB" (first .) (last .)) -}}
{{- end -}}
{{- $bytes -}}
{{- end -}}

{{/* The daemon's memory. The pool is charged to it alone, since it touches each page first. */}}
{{- define "kvcache.memory" -}}
{{- $mib := 1048576 -}}
{{- $pool := include "kvcache.tierBytes" (list "dram" .Values.dram) -}}
{{- /* A 64th is for the pool's index and the kernel's page tables. */ -}}
{{- $bytes := add $pool (div $pool 64) (mul 256 $mib) -}}
{{- with .Values.disk.size -}}
  {{- $block := include "kvcache.bytes" (list "disk.blockSize" $.Values.disk.blockSize) -}}
  {{- /* The daemon counts 256 bytes for a block's index entry, and compression may double the blocks. */ -}}
  {{- $bytes = add $bytes (mul 512 (div (include "kvcache.tierBytes" (list "disk.size" .)) $block)) -}}
{{- end -}}
{{- if or .Values.remote.url .Values.remote.volume -}}
  {{- /* Reads and writes take up to 256 MiB each, and each of two arenas may keep that much. */ -}}
  {{- $bytes = add $bytes (mul 1024 $mib) -}}
{{- end -}}
{{- range $name, $tier := pick .Values "disk" "remote" -}}
  {{- /* A tmpfs is charged to the container that writes it. */ -}}
  {{- if eq (dig "emptyDir" "medium" "" ($tier.volume | default dict)) "Memory" -}}
    {{- $bytes = add $bytes (include "kvcache.tierBytes" (list (print $name ".size") $tier.size)) -}}
  {{- end -}}
{{- end -}}
{{- if .Values.hbm -}}
  {{- /* The driver's contexts. */ -}}
  {{- $bytes = add $bytes (mul 2048 $mib) -}}
{{- end -}}
{{- with .Values.extraMemory -}}
  {{- $bytes = add $bytes (include "kvcache.bytes" (list "extraMemory" .)) -}}
{{- end -}}
{{- div (add $bytes $mib -1) $mib -}}Mi
{{- end -}}
