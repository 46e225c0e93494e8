# A start for production: your own Redis and bucket, and cloud identity in place of keys.
image: {repository: registry.example.com/weighbridge}
store: s3://models/weighbridge
allow: ["hf://", "s3://models"]
auth: {existingSecret: weighbridge-auth}
redis: {existingSecret: weighbridge-redis}
serviceAccount:
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/weighbridge"}
trial:
  redis: {enabled: false}
  s3: {enabled: false}
