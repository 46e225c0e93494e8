# Cluster mode on one machine, for a trial:
#   export WEIGHBRIDGE_API_TOKENS=$(openssl rand -hex 24) S3_SECRET=$(openssl rand -hex 24)
#   docker compose -f deploy/compose.yaml up --build --scale worker=2
name: weighbridge

x-s3-credentials: &s3-credentials
  AWS_ACCESS_KEY_ID: weighbridge
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it to any secret text}

x-environment: &environment
  <<: *s3-credentials
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  # Each of these is passed on if it is set.
  HF_TOKEN:
  WEIGHBRIDGE_OUTAGE_SECONDS:
  WEIGHBRIDGE_S3_ENCRYPTION:
  WEIGHBRIDGE_S3_KMS_KEY:
  WEIGHBRIDGE_S3_REQUESTER_PAYS_BUCKETS:
  WEIGHBRIDGE_S3_UNSIGNED_BUCKETS:
  WEIGHBRIDGE_REDIS_URL: redis://redis:6379/0
  WEIGHBRIDGE_STORE: s3://models/weighbridge

x-weighbridge: &weighbridge
  build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
  environment: *environment
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    redis: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}

services:
  api:
    <<: *weighbridge
    command: [serve, --host=]
    environment:
      <<: *environment
      WEIGHBRIDGE_API_TOKENS: ${WEIGHBRIDGE_API_TOKENS:?set it to the token that clients will send}
      WEIGHBRIDGE_ALLOW: hf://,s3://models
      WEIGHBRIDGE_S3_PUBLIC_URL: http://localhost:8333
    ports: ["127.0.0.1:8000:8000"]

  worker:
    <<: *weighbridge
    command: [worker, --queues, cpu]

  bucket:
    <<: *weighbridge
    entrypoint: [python, -c]
    command:
      - |
        import boto3, contextlib
        s3 = boto3.client("s3")
        with contextlib.suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket="models")
    restart: on-failure
    depends_on:
      s3: {condition: service_healthy}

  redis:
    image: redis:8.8
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck: {test: [CMD, redis-cli, ping], interval: 2s, retries: 30}

  s3:
    image: chrislusf/seaweedfs:4.18
    # Its other ports ask for no credentials, so only S3's leaves the container.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.peers=none
      - -master.port.grpc=9334  # At its default, 4.12 to 4.20 may spin on every core.
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *s3-credentials
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    restart: unless-stopped
    healthcheck: {test: [CMD, wget, -q, --spider, "http://127.0.0.1:8333/healthz"], interval: 2s, retries: 60}

volumes:
  redis:
  s3:
