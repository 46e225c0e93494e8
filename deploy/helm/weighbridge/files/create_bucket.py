"""Makes the trial's bucket, unless another pod has."""

from contextlib import suppress

import boto3

s3 = boto3.client("s3")
with suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
    s3.create_bucket(Bucket="models")
