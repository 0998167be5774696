{{- if .Values.networkPolicy.enabled }}
{{- $servers := include "kvrelay.labels" (list . "server") }}
{{- $scrapers := .Values.networkPolicy.scrapers }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvrelay.metadata" (list . "server") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- $servers | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8000}
      from:
        - podSelector:
            matchLabels: {{- include "kvrelay.labels" (list . "router") | nindent 14 }}
        {{- range $scrapers }}
        - {{ toJson . }}
        {{- end }}
    # On any port, since Mooncake chooses its own. It has no authentication, so this rule is all that guards the pages.
    - from:
        - podSelector:
            matchLabels: {{- $servers | nindent 14 }}
{{- if eq .Values.pool.store "mooncake" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvrelay.metadata" (list . "master") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrelay.labels" (list . "master") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 50051}
      from:
        - podSelector:
            matchLabels: {{- $servers | nindent 14 }}
    {{- /* An empty `from` would let everybody in. */}}
    {{- if and .Values.master.openMetrics $scrapers }}
    - ports:
        - {port: 9004}
      from: {{ toJson $scrapers }}
    {{- end }}
{{- end }}
{{- end }}
