{{- $api := list $ "api" }}
{{- $ingress := .Values.ingress }}
{{- $ingressUrl := ternary (printf "%s://%s%s" (ternary "http" "https" (empty $ingress.tlsSecret)) $ingress.host ($ingress.path | default "" | trimSuffix "/")) "" $ingress.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "weighbridge.metadata" $api | nindent 2 }}
spec:
  replicas: {{ .Values.api.replicas }}
  selector:
    matchLabels: {{- include "weighbridge.selector" $api | nindent 6 }}
  template:
    metadata: {{- include "weighbridge.podMetadata" $api | nindent 6 }}
    spec:
      {{- include "weighbridge.pod" (list $ .Values.api) | nindent 6 }}
      {{- if .Values.trial.s3.enabled }}
      initContainers:
        - name: create-bucket
          {{- include "weighbridge.container" (list $ "cpu") | nindent 10 }}
          command: [python, -c, {{ .Files.Get "files/create_bucket.py" | toJson }}]
          env: {{- include "weighbridge.env" . | nindent 12 }}
          resources: {{ toJson .Values.api.resources }}
      {{- end }}
      containers:
        - name: api
          {{- include "weighbridge.container" (list $ "cpu") | nindent 10 }}
          # The empty host is every address, of IPv4 and IPv6.
          args: [serve, --host=, --port, "8000"{{ if .Values.auth.allowAnonymous }}, --allow-anonymous{{ end }}]
          env:
            {{- include "weighbridge.env" . | nindent 12 }}
            {{- include "weighbridge.authEnv" . | indent 12 }}
            - {name: WEIGHBRIDGE_ALLOW, value: {{ ternary (append .Values.allow "s3://models") .Values.allow .Values.trial.s3.enabled | join "," | quote }}}
            - {name: WEIGHBRIDGE_PUBLIC_URL, value: {{ .Values.publicUrl | default $ingressUrl | quote }}}
            - {name: WEIGHBRIDGE_S3_PUBLIC_URL, value: {{ .Values.s3.publicUrl | quote }}}
            {{- if or .Values.s3.proxyDownloads (and .Values.trial.s3.enabled (not .Values.s3.publicUrl)) }}
            - {name: WEIGHBRIDGE_PROXY_DOWNLOADS, value: "true"}
            {{- end }}
            - {name: WEIGHBRIDGE_RETENTION_DAYS, value: {{ .Values.retentionDays | quote }}}
            - {name: WEIGHBRIDGE_MAX_JOBS, value: {{ .Values.maxJobs | int | quote }}}
          ports: [{name: http, containerPort: 8000}]
          resources: {{ toJson .Values.api.resources }}
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 10}
          # Calls keep arriving until the endpoint's removal has spread.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
---
apiVersion: v1
kind: Service
metadata: {{- include "weighbridge.metadata" $api | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "weighbridge.selector" $api | nindent 4 }}
  ports: [{name: http, port: {{ .Values.service.port }}, targetPort: http}]
---
{{ include "weighbridge.disruptionBudget" (append $api .Values.api.maxUnavailable) }}
