apiVersion: v1
kind: Pod
metadata:
  name: {{ include "weighbridge.name" . }}-test
  labels: {{- toYaml (merge (include "weighbridge.labels" (list $ "test") | fromYaml) .Values.podLabels) | nindent 4 }}
  annotations: {helm.sh/hook: test, helm.sh/hook-delete-policy: before-hook-creation}
spec:
  {{- include "weighbridge.pod" (list $ .Values.api) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: convert
      {{- include "weighbridge.container" (list $ "cpu") | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/convert_a_model.py" | toJson }}]
      args: ["http://{{ include "weighbridge.name" . }}-api:{{ .Values.service.port }}"]
      env:
        {{- include "weighbridge.env" . | nindent 8 }}
        {{- include "weighbridge.authEnv" . | indent 8 }}
      resources: {{ toJson .Values.api.resources }}
