{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "weighbridge.name" $ }}-api
  labels: {{- toYaml (merge (include "weighbridge.labels" (list $ "api") | fromYaml) .labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "weighbridge.selector" (list $ "api") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      {{- if .tokenSecret }}
      authorization: {credentials: {name: {{ quote .tokenSecret }}, key: token}}
      {{- else if include "weighbridge.makesTokens" $ }}
      authorization: {credentials: {name: {{ include "weighbridge.ownSecret" $ }}, key: WEIGHBRIDGE_API_READ_TOKENS}}
      {{- else if not $.Values.auth.allowAnonymous }}
      {{- fail "with auth.existingSecret, set serviceMonitor.tokenSecret" }}
      {{- end }}
{{- end }}
{{- end }}
