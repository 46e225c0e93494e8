{{/* Takes (list SECRET KEY ...). Each variable has its key's name; a trailing ? makes it optional. */}}
{{- define "weighbridge.fromSecret" -}}
{{- $secret := first . -}}
{{- range rest . }}
- name: {{ trimSuffix "?" . }}
  valueFrom:
    secretKeyRef: {name: {{ $secret | quote }}, key: {{ trimSuffix "?" . }}, optional: {{ hasSuffix "?" . }}}
{{- end }}
{{- end }}

{{- define "weighbridge.env" -}}
{{- $name := include "weighbridge.name" . -}}
{{- $own := include "weighbridge.ownSecret" . -}}
{{- $trial := .Values.trial -}}
- {name: WEIGHBRIDGE_STORE, value: {{ .Values.store | default (ternary "s3://models/weighbridge" "" $trial.s3.enabled) | required "set store, or enable trial.s3" | quote }}}
- {name: WEIGHBRIDGE_STALL_SECONDS, value: {{ .Values.stallSeconds | quote }}}
{{- $s3 := .Values.s3 }}
{{- /* An empty variable would still keep EKS from setting the region. */}}
{{- range $variable, $value := dict
  "AWS_DEFAULT_REGION" $s3.region
  "WEIGHBRIDGE_OUTAGE_SECONDS" (ternary (toString .Values.outageSeconds) "" (hasKey .Values "outageSeconds"))
  "WEIGHBRIDGE_S3_ENCRYPTION" $s3.encryption
  "WEIGHBRIDGE_S3_KMS_KEY" $s3.kmsKey
  "WEIGHBRIDGE_S3_REQUESTER_PAYS_BUCKETS" (join "," $s3.requesterPaysBuckets)
  "WEIGHBRIDGE_S3_UNSIGNED_BUCKETS" (join "," $s3.unsignedBuckets) }}
{{- if $value }}
- {name: {{ $variable }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- if $trial.redis.enabled }}
{{- if .Values.redis.existingSecret }}{{ fail "redis.existingSecret is set, so set trial.redis.enabled to false" }}{{ end }}
{{- include "weighbridge.fromSecret" (list $own "REDIS_PASSWORD") }}
- {name: WEIGHBRIDGE_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@{{ $name }}-redis:6379/0"}
{{- else }}
{{- include "weighbridge.fromSecret" (list (required "set redis.existingSecret, or enable trial.redis" .Values.redis.existingSecret) "WEIGHBRIDGE_REDIS_URL") }}
{{- end }}
{{- if $trial.s3.enabled }}
{{- if or .Values.store .Values.s3.endpointUrl }}{{ fail "store or s3.endpointUrl is set, so set trial.s3.enabled to false" }}{{ end }}
- {name: AWS_ENDPOINT_URL_S3, value: "http://{{ $name }}-s3:8333"}
{{- else if .Values.s3.endpointUrl }}
- {name: AWS_ENDPOINT_URL_S3, value: {{ .Values.s3.endpointUrl | quote }}}
{{- end }}
{{- with .Values.s3.existingSecret | default (ternary $own "" $trial.s3.enabled) }}
{{- include "weighbridge.fromSecret" (list . "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY") }}
{{- end }}
{{- with .Values.huggingFace.existingSecret }}
{{- include "weighbridge.fromSecret" (list . "HF_TOKEN") }}
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Workers never see these. */}}
{{- define "weighbridge.authEnv" -}}
{{- $tokens := ternary "WEIGHBRIDGE_API_TOKENS?" "WEIGHBRIDGE_API_TOKENS" .Values.auth.allowAnonymous -}}
{{- with .Values.auth.existingSecret | default (ternary (include "weighbridge.ownSecret" .) "" (not .Values.auth.allowAnonymous)) }}
{{- include "weighbridge.fromSecret" (list . $tokens "WEIGHBRIDGE_API_READ_TOKENS?" "WEIGHBRIDGE_WEBHOOK_SECRETS?") }}
{{- end }}
{{- end }}

{{/* What every container of our image has. Takes (list $ cpu|gpu). */}}
{{- define "weighbridge.container" -}}
{{- $values := (first .).Values -}}
{{- $tag := $values.image.tag | default (first .).Chart.AppVersion -}}
image: "{{ $values.image.repository }}:{{ ternary ($values.image.gpuTag | default (printf "%s-gpu" $tag)) $tag (eq (last .) "gpu") }}"
imagePullPolicy: {{ $values.image.pullPolicy }}
securityContext: {{ toJson $values.securityContext }}
volumeMounts: {{ toJson (prepend $values.extraVolumeMounts (dict "name" "tmp" "mountPath" "/tmp")) }}
{{- end }}

{{/* What every pod of our image has. Takes (list $ ITS_VALUES). */}}
{{- define "weighbridge.pod" -}}
{{- $values := (first .).Values -}}
serviceAccountName: {{ include "weighbridge.serviceAccount" (first .) | quote }}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
securityContext: {{ toJson $values.podSecurityContext }}
volumes: {{ toJson (prepend $values.extraVolumes (dict "name" "tmp" "emptyDir" (dict "sizeLimit" "2Gi"))) }}
{{ toYaml (pick (last .) "terminationGracePeriodSeconds" "nodeSelector" "tolerations" "affinity") }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "weighbridge.podMetadata" -}}
labels: {{- toYaml (merge (include "weighbridge.labels" . | fromYaml) (first .).Values.podLabels) | nindent 2 }}
annotations: {{ toJson (first .).Values.podAnnotations }}
{{- end }}

{{/* Takes (list $ COMPONENT MAX_UNAVAILABLE). */}}
{{- define "weighbridge.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "weighbridge.metadata" (initial .) | nindent 2 }}
spec:
  maxUnavailable: {{ last . }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "weighbridge.selector" (initial .) | nindent 6 }}
{{- end }}
