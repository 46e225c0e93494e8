{{- $own := include "weighbridge.ownSecret" . }}
{{- range $server, $values := .Values.trial }}
{{- if $values.enabled }}
{{- $component := list $ $server }}
{{- $port := ternary 6379 8333 (eq $server "redis") }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "weighbridge.metadata" $component | nindent 2 }}
spec:
  serviceName: {{ include "weighbridge.name" $ }}-{{ $server }}
  selector:
    matchLabels: {{- include "weighbridge.selector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "weighbridge.selector" $component | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      securityContext: {{ toJson $.Values.podSecurityContext }}
      volumes: [{name: tmp, emptyDir: {}}]
      containers:
        - name: {{ $server }}
          image: {{ quote $values.image }}
          {{- if eq $server "redis" }}
          command: [redis-server]
          # The leading - makes IPv6 optional.
          args: [--bind, 0.0.0.0, "-::*", --port, "{{ $port }}", --dir, /data,
                 --requirepass, $(REDIS_PASSWORD),
                 --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
          env: {{- include "weighbridge.fromSecret" (list $own "REDIS_PASSWORD") | indent 12 }}
          {{- else }}
          command: [weed, server]
          # Its other ports ask for no credentials, so only S3's leaves the pod.
          # With the master's default gRPC port, 4.12 to 4.20 may spin on every core.
          args: [-dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -master.telemetry=false,
                 -master.peers=none, -master.port.grpc=9334, -master.volumeSizeLimitMB=1024,
                 -volume.max=0, -volume.preStopSeconds=0,
                 -s3, -s3.ip.bind=0.0.0.0, -s3.port={{ $port }}, -s3.port.iceberg=0]
          env: {{- include "weighbridge.fromSecret" (list ($.Values.s3.existingSecret | default $own) "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY") | indent 12 }}
          {{- end }}
          ports: [{name: {{ $server }}, containerPort: {{ $port }}}]
          readinessProbe: {tcpSocket: {port: {{ $server }}}, periodSeconds: 2}
          resources: {{ toJson $values.resources }}
          securityContext: {{ toJson $.Values.securityContext }}
          volumeMounts: [{name: data, mountPath: /data}, {name: tmp, mountPath: /tmp}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ $values.size }}}}
---
apiVersion: v1
kind: Service
metadata: {{- include "weighbridge.metadata" $component | nindent 2 }}
spec:
  selector: {{- include "weighbridge.selector" $component | nindent 4 }}
  ports: [{name: {{ $server }}, port: {{ $port }}, targetPort: {{ $server }}}]
{{- end }}
{{- end }}
