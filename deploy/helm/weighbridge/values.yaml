# The defaults are a trial, with a Redis and an S3 server of its own. See values-production.yaml.

image:
  # Build it from deploy/Dockerfile and push it where the cluster can pull it.
  repository: weighbridge
  # Default: the chart's appVersion. The GPU image's default is that with "-gpu".
  tag: ""
  gpuTag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# An s3:// prefix for results, reports and records. Default: in the trial's bucket.
store: ""
# What requests may name beside the store: hf:// and s3:// prefixes, folders, and webhooks' URLs.
# The trial's bucket is added.
allow: ["hf://"]
# The API's address as its users know it. Default: the ingress's.
publicUrl: ""
retentionDays: 30
maxJobs: 10000
stallSeconds: 1800
# How long a job waits for S3 or the Hub.
outageSeconds: 900

auth:
  # Has WEIGHBRIDGE_API_TOKENS, and may have WEIGHBRIDGE_API_READ_TOKENS and
  # WEIGHBRIDGE_WEBHOOK_SECRETS. Default: the chart makes one token of each kind.
  existingSecret: ""
  # No tokens, for a service that something else guards.
  allowAnonymous: false

redis:
  # Has WEIGHBRIDGE_REDIS_URL. Needed unless trial.redis is enabled.
  existingSecret: ""

s3:
  # Has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave it out to use the pods' cloud identity.
  existingSecret: ""
  # Default: the one that the cloud gives the pods, or else us-east-1.
  region: ""
  # For a server other than AWS's.
  endpointUrl: ""
  # That server as the holders of download links reach it.
  publicUrl: ""
  # Links lead to the API, for a server that users cannot reach. So do the trial's, without publicUrl.
  proxyDownloads: false
  # AES256, aws:kms or aws:kms:dsse, for a bucket whose policy demands the header.
  encryption: ""
  kmsKey: ""
  # Names of buckets whose requests you agree to pay for, and of public ones to read unsigned.
  requesterPaysBuckets: []
  unsignedBuckets: []

huggingFace:
  # Has HF_TOKEN.
  existingSecret: ""

serviceAccount:
  create: true
  name: ""
  # For cloud identity, such as eks.amazonaws.com/role-arn.
  annotations: {}

# For the API and the workers alike.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

api:
  replicas: 2
  terminationGracePeriodSeconds: 30
  maxUnavailable: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

workers:
  cpu:
    enabled: true
    replicas: 2
    # At SIGTERM an idle worker leaves at once. A busy one finishes its unit, or hands it back 15 s
    # before this time is up, since Kubernetes scales down without knowing which pods are busy.
    terminationGracePeriodSeconds: 14400
    maxUnavailable: 25%
    # A unit uses as many threads as the CPU limit allows. Memory is for generation.
    resources:
      requests: {cpu: "2", memory: 4Gi}
      limits: {cpu: "4", memory: 8Gi}
    nodeSelector: {}
    tolerations: []
    affinity: {}
    # With KEDA: one worker for each unit that waits or runs.
    autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 16}
  gpu:
    enabled: false
    replicas: 1
    terminationGracePeriodSeconds: 14400
    maxUnavailable: 1
    resources:
      requests: {cpu: "4", memory: 16Gi}
      limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
    nodeSelector: {}
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
    affinity: {}
    # At zero, only jobs with `device: gpu` wake one. Those with `auto` use the CPU workers.
    autoscaling: {enabled: false, minReplicas: 0, maxReplicas: 4}

keda:
  # The Prometheus that scrapes the ServiceMonitor.
  prometheusUrl: ""

service:
  type: ClusterIP
  port: 80

ingress:
  enabled: false
  className: ""
  host: ""
  # The API serves this prefix itself, so it needs no rewrite.
  path: /
  tlsSecret: ""
  # Let reads take over 300 s, the longest that a call waits for a job.
  annotations: {}

networkPolicy:
  enabled: false
  # Peers that may call the API, beside this release's pods: the ingress controller, Prometheus.
  apiFrom: []
  # Egress rules, beside DNS and this release's pods. Empty leaves egress open.
  egress: []

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  # A Secret whose key `token` is one API token. Needed with auth.existingSecret.
  tokenSecret: ""

trial:
  redis:
    enabled: true
    image: redis:8.8
    size: 2Gi
    storageClass: ""
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 1Gi}
  s3:
    enabled: true
    image: chrislusf/seaweedfs:4.18
    size: 100Gi
    storageClass: ""
    resources:
      requests: {cpu: 500m, memory: 1Gi}
      limits: {memory: 4Gi}
