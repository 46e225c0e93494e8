{{- $keys := list }}
{{- if include "weighbridge.makesTokens" . }}
{{- $keys = concat $keys (list "WEIGHBRIDGE_API_TOKENS" "WEIGHBRIDGE_API_READ_TOKENS") }}
{{- end }}
{{- if .Values.trial.redis.enabled }}
{{- $keys = append $keys "REDIS_PASSWORD" }}
{{- end }}
{{- if .Values.trial.s3.enabled }}
{{- $keys = concat $keys (list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY") }}
{{- end }}
{{- if $keys }}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace (include "weighbridge.ownSecret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "weighbridge.metadata" (list $ "generated") | nindent 2 }}
data:
  {{- range $keys }}
  {{ . }}: {{ get $earlier . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
