{{- $settings := deepCopy .Values.server.settings }}
{{- if hasKey $settings "shutdown_timeout" }}
{{- fail "set shutdownTimeout, and not server.settings.shutdown_timeout, so that the pods' grace period follows it" }}
{{- end }}
{{- $_ := set $settings "shutdown_timeout" .Values.shutdownTimeout }}
{{- if eq .Values.pool.store "folder" }}
{{- $folder := dict "path" "/pool/pages" "max_size" .Values.pool.folder.maxSize }}
{{- $settings = merge $settings (dict "kv_connector_config" (dict "folder_store" $folder)) }}
{{- else if eq .Values.pool.store "mooncake" }}
{{- $master := printf "%s-master:50051" (include "kvrelay.name" .) }}
{{- $mooncake := dict "pool" $master "segment_size" .Values.pool.mooncake.segmentSize "master_timeout" 600 }}
{{- $settings = merge $settings (dict "kv_connector_config" (dict "mooncake_store" $mooncake)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvrelay.metadata" (list . "server") | nindent 2 }}
data:
  settings.json: {{ toJson $settings | quote }}
