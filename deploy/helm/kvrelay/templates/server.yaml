{{- $labels := include "kvrelay.labels" (list . "server") }}
{{- $server := .Values.server }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" (list . "server") | nindent 2 }}
spec:
  replicas: {{ $server.replicas }}
  progressDeadlineSeconds: {{ add $server.startTimeout .Values.shutdownTimeout 600 }}
  strategy:
    # An extra pod would need a spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/settings: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum | quote }}
    spec:
      {{- include "kvrelay.pod" (list . $server) | nindent 6 }}
      {{- include "kvrelay.gracePeriod" . | nindent 6 }}
      affinity: {{ toJson $server.affinity }}
      {{- if eq .Values.pool.store "folder" }}
      initContainers:
        # The kubelet makes the folder for root, and a server refuses one that everybody may write to.
        - name: own-pool
          image: {{ quote .Values.image }}
          command: [chown, "10001:10001", /pool]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: pool, mountPath: /pool}
      {{- end }}
      containers:
        - name: server
          {{- include "kvrelay.container" (list . $server) | nindent 10 }}
          {{- include "kvrelay.preStop" . | nindent 10 }}
          args:
            - serve
            - {{ required "set model" .Values.model | quote }}
            - --host=0.0.0.0
            - --port=8000
            - --config=/etc/kvrelay/settings.json
            {{- range $server.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "kvrelay.apiKey" . | nindent 12 }}
            {{- range $server.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div $server.startTimeout 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # /health stays 200 while the pool is down, so a fault of the pool restarts no server.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: settings, mountPath: /etc/kvrelay, readOnly: true}
            - {name: home, mountPath: /home/kvrelay}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            {{- if eq .Values.pool.store "folder" }}
            - {name: pool, mountPath: /pool}
            {{- end }}
            {{- range $server.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ include "kvrelay.name" . }}-server}
        - name: home
          {{- if $server.homeClaim }}
          persistentVolumeClaim: {claimName: {{ quote $server.homeClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote $server.sharedMemory }}}
        - name: tmp
          emptyDir: {}
        {{- if eq .Values.pool.store "folder" }}
        - name: pool
          hostPath:
            path: {{ printf "%s/%s/%s" .Values.pool.folder.hostPath .Release.Namespace .Release.Name | quote }}
            type: DirectoryOrCreate
        {{- end }}
        {{- range $server.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" (list . "server") | nindent 2 }}
spec:
  # Its name has an address for each server, and the router follows them.
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvrelay.metadata" (list . "server") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
