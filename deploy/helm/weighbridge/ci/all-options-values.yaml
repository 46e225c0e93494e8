# Every option that adds to the manifests. It goes on top of values-production.yaml.
image: {tag: "1", gpuTag: 1-gpu, pullSecrets: [{name: registry}]}
allow: ["hf://", "s3://models", "https://ci.example.com/hooks"]
auth: {existingSecret: weighbridge-auth}
s3:
  existingSecret: weighbridge-s3
  region: eu-west-1
  endpointUrl: http://s3.storage:9000
  publicUrl: https://s3.example.com
  encryption: aws:kms
  kmsKey: alias/models
  requesterPaysBuckets: [paid, also-paid]
  unsignedBuckets: [public]
outageSeconds: 0
huggingFace: {existingSecret: weighbridge-hub}
maxJobs: 2000000
extraEnv: [{name: HF_HUB_ETAG_TIMEOUT, value: "30"}]
extraVolumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
extraVolumeMounts: [{name: models, mountPath: /models}]
podLabels: {team: inference}
podAnnotations: {example.com/owner: inference}
api:
  nodeSelector: {pool: services}
workers:
  cpu:
    autoscaling: {enabled: true}
    affinity:
      nodeAffinity:
        preferredDuringSchedulingIgnoredDuringExecution:
          - {weight: 1, preference: {matchExpressions: [{key: spot, operator: Exists}]}}
  gpu:
    enabled: true
    autoscaling: {enabled: true}
keda: {prometheusUrl: "http://prometheus.monitoring:9090"}
ingress:
  enabled: true
  className: traefik
  host: ml.example.com
  path: /weighbridge
  tlsSecret: weighbridge-tls
  annotations: {example.com/timeout: "330"}
networkPolicy:
  enabled: true
  apiFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
  egress: [{ports: [{port: 443}, {port: 6379}]}]
serviceMonitor: {enabled: true, labels: {release: prometheus}, tokenSecret: weighbridge-scrape}
