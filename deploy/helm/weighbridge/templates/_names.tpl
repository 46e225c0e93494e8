{{/* Short enough for a suffix, and for the hash in a StatefulSet's labels. */}}
{{- define "weighbridge.name" -}}
{{- $name := ternary .Release.Name (printf "%s-weighbridge" .Release.Name) (contains "weighbridge" .Release.Name) -}}
{{- $name | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{- define "weighbridge.release" -}}
app.kubernetes.io/name: weighbridge
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* These three take (list $ COMPONENT). */}}
{{- define "weighbridge.selector" -}}
{{ include "weighbridge.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "weighbridge.labels" -}}
{{- $root := first . -}}
{{ include "weighbridge.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "weighbridge.metadata" -}}
name: {{ include "weighbridge.name" (first .) }}-{{ last . }}
labels: {{- include "weighbridge.labels" . | nindent 2 }}
{{- end }}

{{- define "weighbridge.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (ternary (include "weighbridge.name" .) "default" .Values.serviceAccount.create) -}}
{{- end }}

{{- define "weighbridge.ownSecret" -}}
{{ include "weighbridge.name" . }}-generated
{{- end }}

{{- define "weighbridge.makesTokens" -}}
{{- if not (or .Values.auth.existingSecret .Values.auth.allowAnonymous) }}true{{ end -}}
{{- end }}
