{{/* Short enough that a Service's name still fits with its suffix. */}}
{{- define "kvrelay.name" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "kvrelay.labels" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "kvrelay.metadata" -}}
name: {{ include "kvrelay.name" (index . 0) }}-{{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace | quote }}
labels: {{- include "kvrelay.labels" . | nindent 2 }}
{{- end }}

{{/* What all pods have. Takes the root and the component's values. */}}
{{- define "kvrelay.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson (index . 0).Values.imagePullSecrets }}
nodeSelector: {{ toJson (index . 1).nodeSelector }}
tolerations: {{ toJson (index . 1).tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What all containers have. Takes the root and the component's values. */}}
{{- define "kvrelay.container" -}}
image: {{ required "set image to one that is built from the project's Dockerfile" (index . 0).Values.image | quote }}
resources: {{ toJson (index . 1).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "kvrelay.apiKey" -}}
{{- if .Values.apiKeySecret }}
- name: KVRELAY_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote .Values.apiKeySecret }}, key: api-key}
{{- else if not .Values.allowAnyClient }}
{{- fail "set apiKeySecret to a Secret with the key api-key, or set allowAnyClient to run with no key" }}
{{- end }}
{{- end }}

{{/*
A pod refuses requests from the moment that it is signalled, so it first waits 5 s for its Service to drop it. After
the open requests' time, it needs 20 s for the last bytes and saves.
*/}}
{{- define "kvrelay.preStop" -}}
lifecycle:
  preStop:
    sleep: {seconds: 5}
{{- end }}

{{- define "kvrelay.gracePeriod" -}}
terminationGracePeriodSeconds: {{ add 5 .Values.shutdownTimeout 20 }}
{{- end }}
