"""The peer of an S3 job: downloads a prefix and uploads some bytes, at once, and computes nothing.

It keeps no byte, signs no payload and sends no checksum, so no boto3 script should be faster.

Usage: boto3_copy.py BUCKET SOURCE_PREFIX OUTPUT_KEY OUTPUT_BYTES PART_MIB THREADS
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import boto3
from botocore.config import Config


def copy(bucket: str, prefix: str, key: str, size: int, part_bytes: int, threads: int) -> None:
    """`threads` download, and as many upload."""
    config = Config(
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
        max_pool_connections=2 * threads,
    )
    client = boto3.client("s3", config=config)
    # Like weights, random bytes do not compress.
    part = random.randbytes(1 << 20) * (part_bytes >> 20)
    place = {"Bucket": bucket, "Key": key}
    place["UploadId"] = client.create_multipart_upload(**place)["UploadId"]

    def download(name: str, start: int) -> None:
        span = f"bytes={start}-{start + part_bytes - 1}"
        body = client.get_object(Bucket=bucket, Key=name, Range=span)["Body"]
        while body.read(1 << 20):
            pass

    def upload(start: int) -> dict[str, object]:
        number = start // part_bytes + 1
        reply = client.upload_part(**place, PartNumber=number, Body=part[: size - start])
        return {"PartNumber": number, "ETag": reply["ETag"]}

    with ThreadPoolExecutor(threads) as readers, ThreadPoolExecutor(threads) as writers:
        parts = writers.map(upload, range(0, size, part_bytes))
        reads = [
            readers.submit(download, item["Key"], start)
            for item in client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]
            for start in range(0, item["Size"], part_bytes)
        ]
        client.complete_multipart_upload(**place, MultipartUpload={"Parts": list(parts)})
        for read in reads:
            read.result()


if __name__ == "__main__":
    bucket, prefix, key, size, part_mebibytes, threads = sys.argv[1:]
    copy(bucket, prefix, key, int(size), int(part_mebibytes) << 20, int(threads))
