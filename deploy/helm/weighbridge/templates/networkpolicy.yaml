{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $release := dict "podSelector" (dict "matchLabels" (include "weighbridge.release" $ | fromYaml)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weighbridge.metadata" (list $ "release") | nindent 2 }}
spec:
  podSelector: {{ toJson $release.podSelector }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress:
    - from: [{{ toJson $release }}]
      ports: [{port: 8000}, {port: 6379}, {port: 8333}]
    {{- with .apiFrom }}
    - from: {{ toJson . }}
      ports: [{port: 8000}]
    {{- end }}
  {{- with .egress }}
  egress:
    - to: [{{ toJson $release }}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
