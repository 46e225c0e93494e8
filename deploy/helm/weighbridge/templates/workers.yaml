{{- range $queue, $values := .Values.workers }}
{{- if $values.enabled }}
{{- $workers := list $ (printf "%s-worker" $queue) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "weighbridge.metadata" $workers | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  # Without a spare GPU or node, a new pod can start only once an old one has gone.
  strategy: {rollingUpdate: {maxUnavailable: 1}}
  selector:
    matchLabels: {{- include "weighbridge.selector" $workers | nindent 6 }}
  template:
    metadata: {{- include "weighbridge.podMetadata" $workers | nindent 6 }}
    spec:
      {{- include "weighbridge.pod" (list $ $values) | nindent 6 }}
      containers:
        - name: worker
          {{- include "weighbridge.container" (list $ $queue) | nindent 10 }}
          # One unit a pod: running out of memory kills every process in the container.
          args: [worker, --queues, {{ $queue }}, --concurrency, "1", --heartbeat-file, /tmp/heartbeat]
          env:
            - {name: WEIGHBRIDGE_DRAIN_SECONDS, value: {{ sub $values.terminationGracePeriodSeconds 15 | quote }}}
            {{- include "weighbridge.env" $ | nindent 12 }}
          resources: {{ toJson $values.resources }}
          {{- $beats := toJson (list "sh" "-c" "find /tmp/heartbeat -mmin -2 | grep -q .") }}
          startupProbe: {exec: {command: {{ $beats }}}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
          livenessProbe: {exec: {command: {{ $beats }}}, periodSeconds: 30, timeoutSeconds: 10}
          # The file is empty while Redis takes no writes.
          readinessProbe: {exec: {command: [test, -s, /tmp/heartbeat]}, timeoutSeconds: 10}
---
{{ include "weighbridge.disruptionBudget" (append $workers $values.maxUnavailable) }}
{{- if $values.autoscaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "weighbridge.metadata" $workers | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "weighbridge.name" $ }}-{{ last $workers }}}
  minReplicaCount: {{ $values.autoscaling.minReplicas }}
  maxReplicaCount: {{ $values.autoscaling.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling needs keda.prometheusUrl" $.Values.keda.prometheusUrl | quote }}
        {{- $series := printf "{namespace=%q,service=\"%s-api\",queue=%q}" $.Release.Namespace (include "weighbridge.name" $) $queue }}
        # Every API pod reports the whole queue, hence `max`.
        query: max(weighbridge_queue_depth{{ $series }}) + max(weighbridge_running_units{{ $series }})
        threshold: "1"
        ignoreNullValues: "false"
{{- end }}
{{- end }}
{{- end }}
