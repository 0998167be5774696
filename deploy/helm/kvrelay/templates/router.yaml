{{- $labels := include "kvrelay.labels" (list . "router") }}
{{- $router := .Values.router }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" (list . "router") | nindent 2 }}
spec:
  replicas: {{ $router.replicas }}
  # It is not ready until a server is.
  progressDeadlineSeconds: {{ add .Values.server.startTimeout 600 }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "kvrelay.pod" (list . $router) | nindent 6 }}
      {{- include "kvrelay.gracePeriod" . | nindent 6 }}
      containers:
        - name: router
          {{- include "kvrelay.container" (list . $router) | nindent 10 }}
          {{- include "kvrelay.preStop" . | nindent 10 }}
          args:
            - router
            - --server=dns+http://{{ include "kvrelay.name" . }}-server:8000
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout={{ .Values.shutdownTimeout }}
            {{- range $router.args }}
            - {{ quote . }}
            {{- end }}
          env: {{- include "kvrelay.apiKey" . | default "[]" | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          # Not /health, which fails while no server is up, and a restart would not mend that.
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" (list . "router") | nindent 2 }}
spec:
  type: {{ $router.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ $router.service.port }}, targetPort: http}
