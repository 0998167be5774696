{{- if eq .Values.pool.store "mooncake" }}
{{- $labels := include "kvrelay.labels" (list . "master") }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" (list . "master") | nindent 2 }}
spec:
  replicas: 1
  # Two masters at once would split the pool.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "kvrelay.pod" (list . .Values.master) | nindent 6 }}
      containers:
        - name: master
          {{- include "kvrelay.container" (list . .Values.master) | nindent 10 }}
          args:
            - mooncake-master
            - --pool-file=/tmp/pool.json
            - --host=$(POD_IP)
            - --rpc-port=50051
            - --metrics-port=9004
            {{- if .Values.master.openMetrics }}
            - --metrics-host=$(POD_IP)
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: rpc, containerPort: 50051}
            {{- if .Values.master.openMetrics }}
            - {name: http, containerPort: 9004}
            {{- end }}
          # There is no liveness probe, since the command exits if Mooncake's process dies.
          readinessProbe:
            tcpSocket: {port: rpc}
            periodSeconds: 2
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" (list . "master") | nindent 2 }}
spec:
  # Its address outlives the pod, so servers find a new master where the old one was.
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: rpc, port: 50051, targetPort: rpc}
{{- end }}
