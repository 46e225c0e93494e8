"""Jobs on a real MinIO. What only AWS or another store would answer is put in front of it."""

import io
import json
import re
import time
import uuid
from datetime import datetime
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import boto3
import httpx
import pytest
from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

import weighbridge
from tests import servers
from tests.models import write_llama
from tests.servers import BUCKET
from tests.service.driving import finish, submit
from tests.stages.stepping import SteppedJob
from weighbridge.contract.errors import RequestError, StorageError, TransientError
from weighbridge.storage import s3_client
from weighbridge.storage.locations import open_folder
from weighbridge.storage.s3_links import sign_links

PAGE = (Path(__file__).parents[2] / "docs/reference/storage.md").read_text()
POLICY = json.loads(re.search("```json(.*?)```", PAGE, re.DOTALL)[1])
RIGHTS = [right for statement in POLICY["Statement"] for right in statement["Action"]]
PT = {"format": "torch", "container": "pt"}
WEIGHTS = {"level": "weights"}


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with servers.minio_server(tmp_path_factory.mktemp("minio")) as environment:
        yield environment


@pytest.fixture(autouse=True)
def root(minio, monkeypatch):
    """A client with all rights. The library has them too, until a test limits it."""
    for name, value in minio.items():
        monkeypatch.setenv(name, value)
    return servers.s3_client(minio)


@pytest.fixture
def limit_to(minio, monkeypatch):
    sts = boto3.Session().client("sts")

    def assume(*statements):
        policy = json.dumps(POLICY | {"Statement": statements})
        role = {"RoleArn": "arn:aws:iam::000000000000:role/any", "RoleSessionName": "test"}
        granted = sts.assume_role(**role, Policy=policy, DurationSeconds=3600)["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", granted["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", granted["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", granted["SessionToken"])
        monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", granted["Expiration"].isoformat())
        return granted["Expiration"].timestamp()

    return assume


@pytest.fixture
def out():
    return f"s3://{BUCKET}/team/{uuid.uuid4().hex}"


@pytest.fixture
def in_front():
    """Gives a function the library's requests of one kind. It may answer in the server's place."""
    hooks = []

    def put(event, answer):
        def hook(request, **_):
            if refusal := answer(request):
                status, code = refusal
                body = io.BytesIO(f"<Error><Code>{code}</Code></Error>".encode())
                return AWSResponse(
                    request.url, status, {}, HTTPResponse(body, preload_content=False)
                )
            return None

        hooks.append((s3_client.client(BUCKET).meta.events, event, hook))
        hooks[-1][0].register_first(event, hook)

    yield put
    for events, event, hook in hooks:
        events.unregister(event, hook)


def store_model(folder, location):
    for path in folder.iterdir():
        open_folder(location).put(path.name, path.read_bytes())
    return location


def left_in(root, location):
    """Returns the keys of all objects and unfinished uploads."""
    bucket, prefix = s3_client.bucket_and_key(f"{location}/")
    found = root.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
    found += root.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
    return [item["Key"].removeprefix(prefix) for item in found if item["Key"].startswith(prefix)]


def test_the_documented_policy_runs_every_kind_of_job(root, limit_to, out, tmp_path):
    source = store_model(write_llama(tmp_path / "llama", shards=2, tokenizer=True), f"{out}/in")
    credentials_end = limit_to(*POLICY["Statement"])
    with pytest.raises(StorageError, match="s3:PutObject"):
        open_folder(f"s3://{BUCKET}/other-team").put("a", b"")

    settings = {"WEIGHBRIDGE_STORE": f"{out}/store", "WEIGHBRIDGE_ALLOW": out}
    with servers.service(tmp_path, settings) as (_, api):
        fp8 = {"format": "fp8", "max_shard_size": 80_000}
        requests = [
            {"target": fp8},
            {"target": PT, "destination": f"{out}/pt"},
            {"source": f"{source}/model-00001-of-00002.safetensors", "reference": source},
            {"target": fp8, "validation": WEIGHTS | {"gates": {"min_sqnr_db": 99}}},
        ]
        ids = [submit(api, {"source": source, "validation": WEIGHTS} | each) for each in requests]
        jobs = [finish(api, job_id) for job_id in ids]
        assert [job["status"] for job in jobs] == ["succeeded"] * 3 + ["rejected"], jobs
        assert left_in(root, f"{out}/pt") == [file["name"] for file in jobs[1]["output"]["files"]]
        links = api.get(f"/jobs/{ids[0]}/downloads", params={"expires_in": 604_800}).json()["files"]
        assert len(httpx.get(links[0]["url"], trust_env=False).content) == links[0]["size"]
        expires = datetime.fromisoformat(links[0]["expires_at"]).timestamp()
        assert credentials_end - 60 < expires <= credentials_end

    def stepped(name, target, **fields):
        job = SteppedJob(tmp_path, source, f"{out}/{name}", target, **fields)
        workspace = f"{out}/store/jobs/{job.context.id}"
        places = {"workspace": workspace, "receipts": f"{workspace}/shards"}
        job.context = job.context.model_copy(update=places)
        return job

    few = {"tokens": 16}
    static = {"format": "fp8", "activations": "static"}
    calibrated = stepped("static", static, calibration=few, validation=few | {"prompts": []})
    assert calibrated.finish().status == "succeeded"
    assert {"calibrate", "generate"} < calibrated.results.keys()

    failed = stepped("retried", fp8, validation=WEIGHTS).run_until("store").fail()
    retry = failed.retry().run_until("check")
    assert all(shard["reused"] for shard in retry.results["convert"])
    retry.unit("abandon")
    assert left_in(root, f"{out}/retried") == []
    open_folder(failed.context.workspace).remove_all()
    assert left_in(root, failed.context.workspace) == []


@pytest.mark.parametrize("right", RIGHTS)
def test_each_right_of_the_policy_is_missed_at_planning(llama, limit_to, out, tmp_path, right):
    rest = [s | {"Action": [a for a in s["Action"] if a != right]} for s in POLICY["Statement"]]
    limit_to(*[statement for statement in rest if statement["Action"]])
    with pytest.raises(StorageError, match=f"needs {right}") as raised:
        SteppedJob(tmp_path, llama, out).unit("plan")
    assert raised.value.code == "access_denied"


def test_a_probe_notices_that_writes_are_no_longer_allowed(limit_to, out):
    open_folder(out).probe()
    limit_to(*POLICY["Statement"][1:])
    with pytest.raises(StorageError, match="s3:PutObject"):
        open_folder(out).probe()


def test_a_side_file_that_may_not_be_read_fails_the_plan(llama, limit_to, out):
    (llama / "LICENSE").write_text("for members")
    store_model(llama, out)
    denial = {"Effect": "Deny", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::*/LICENSE"}
    limit_to(*POLICY["Statement"], denial)
    with pytest.raises(StorageError, match=r"LICENSE.*s3:GetObject"):
        weighbridge.plan(out, "fp8")


def test_a_missing_key_that_is_called_forbidden_is_missing(root, llama, out, in_front):
    def forbid_missing(request):
        key = urlsplit(request.url).path.removeprefix(f"/{BUCKET}/")
        found = root.list_objects_v2(Bucket=BUCKET, Prefix=key).get("Contents", [])
        return None if key in [item["Key"] for item in found] else (403, "AccessDenied")

    in_front("before-send.s3.HeadObject", forbid_missing)
    assert weighbridge.convert(llama, PT, out, validation=WEIGHTS).report.verdict == "pass"


@pytest.mark.parametrize(
    ("setting", "value", "stored"),
    [("ENCRYPTION", "AES256", "AES256"), ("KMS_KEY", "local", "aws:kms")],
)
def test_a_policy_that_demands_encryption(
    root, llama, limit_to, out, monkeypatch, setting, value, stored
):
    unencrypted = {"Null": {"s3:x-amz-server-side-encryption": "true"}}
    denial = {"Effect": "Deny", "Action": "s3:PutObject", "Condition": unencrypted}
    # Unlike AWS, MinIO holds the parts of an upload to this too, though none can carry the header.
    limit_to(*POLICY["Statement"], denial | {"Resource": f"arn:aws:s3:::{BUCKET}/*.json"})
    with pytest.raises(StorageError, match="WEIGHBRIDGE_S3_ENCRYPTION"):
        weighbridge.convert(llama, PT, out)
    monkeypatch.setenv(f"WEIGHBRIDGE_S3_{setting}", value)
    for file in weighbridge.convert(llama, PT, out, validation=WEIGHTS).output.files:
        key = s3_client.bucket_and_key(f"{out}/{file.name}")[1]
        assert root.head_object(Bucket=BUCKET, Key=key)["ServerSideEncryption"] == stored


def test_a_bucket_whose_requester_pays(llama, out, in_front, monkeypatch):
    def demand_payment(request):
        return None if "x-amz-request-payer" in request.headers else (403, "AccessDenied")

    source = store_model(llama, f"{out}/in")
    in_front("before-send.s3", demand_payment)
    with pytest.raises(StorageError, match="WEIGHBRIDGE_S3_REQUESTER_PAYS_BUCKETS"):
        weighbridge.plan(source, "fp8")
    monkeypatch.setenv("WEIGHBRIDGE_S3_REQUESTER_PAYS_BUCKETS", f"other, {BUCKET}")
    in_front("before-send.s3", demand_payment)
    weighbridge.convert(source, PT, f"{out}/pt", validation=WEIGHTS)
    (link,), _ = sign_links(f"{out}/pt", ["config.json"], 60, None)
    assert parse_qs(urlsplit(link).query)["x-amz-request-payer"] == ["requester"]
    assert httpx.get(link, trust_env=False).json()["model_type"] == "llama"


def test_a_public_bucket_is_read_without_credentials(root, llama, monkeypatch):
    root.create_bucket(Bucket="public")
    source = store_model(llama, "s3://public/llama")
    anyone = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    anyone["Resource"] = ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]
    root.put_bucket_policy(Bucket="public", Policy=json.dumps(POLICY | {"Statement": [anyone]}))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StorageError, match="WEIGHBRIDGE_S3_UNSIGNED_BUCKETS"):
        weighbridge.plan(source, "fp8")
    monkeypatch.setenv("WEIGHBRIDGE_S3_UNSIGNED_BUCKETS", "public")
    assert weighbridge.plan(source, "fp8").quantized_share > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"ENCRYPTION": "yes"},
        {"ENCRYPTION": "AES256", "KMS_KEY": "k"},
        {"UNSIGNED_BUCKETS": "s3://a"},
    ],
)
def test_a_wrong_setting_is_named(out, monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setenv(f"WEIGHBRIDGE_S3_{name}", value)
    with pytest.raises(RequestError, match=f"WEIGHBRIDGE_S3_{name}"):
        weighbridge.open_checkpoint(out)


def test_a_link_is_signed_for_the_buckets_region_and_the_readers_address(minio, out, monkeypatch):
    open_folder(out).put("a b", b"content")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    public = minio["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    (link,), expires = sign_links(out, ["a b"], 7 * 86_400, public)
    assert link.startswith(public)
    assert httpx.get(link, trust_env=False).content == b"content"
    assert expires > time.time() + 6 * 86_400


def test_a_link_to_aws_names_the_buckets_own_host(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    reply = {"parsed_response": {"Error": {"Region": "af-south-1"}}, "context": {"bucket": "far"}}
    reply |= {"response_dict": None, "exception": None}  # botocore's own handlers take these too.
    s3_client.client("far").meta.events.emit("response-received.s3.ListObjectsV2", **reply)
    sign = s3_client.signing_client("far", None)[0].generate_presigned_url  # It calls nobody.
    link = sign("get_object", {"Bucket": "far", "Key": "a"})
    assert link.startswith("https://far.s3.af-south-1.amazonaws.com/a?")


def test_an_ended_job_leaves_no_upload_on_minio(root, llama, out, tmp_path):
    job = SteppedJob(tmp_path, llama, out).run_until("store")
    assert "model.safetensors" in left_in(root, out)
    job.unit("abandon")
    assert left_in(root, out) == []


def test_a_versioned_bucket_keeps_a_staged_file_once(root, llama):
    root.create_bucket(Bucket="versioned")
    root.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    weighbridge.convert(llama, PT, "s3://versioned/out", validation=WEIGHTS)
    versions = root.list_object_versions(Bucket="versioned")["Versions"]
    assert [each["Key"] for each in versions if each["Size"] > 100_000] == ["out/model.pt"]


def test_publishing_reports_its_copies_as_progress(llama, out, tmp_path):
    job = SteppedJob(tmp_path, llama, out, PT, validation=WEIGHTS).run_until("publish")
    job.progress.clear()
    sizes = {file.name: file.size for file in job.finish().output.files}
    assert sum(job.progress) == sizes["model.pt"]


@pytest.mark.parametrize(
    ("operation", "status", "code"),
    [
        ("UploadPart", 400, "RequestTimeout"),
        ("UploadPart", 400, "KMS.ThrottlingException"),
        ("PutObject", 409, "ConditionalRequestConflict"),
        ("CompleteMultipartUpload", 200, "InternalError"),
        ("GetObject", 500, "InternalError"),
    ],
)
def test_the_library_waits_out_an_outage(
    llama, out, in_front, clock, caplog, operation, status, code
):
    in_front(f"before-send.s3.{operation}", lambda _: clock.now < 30 and (status, code))
    assert weighbridge.convert(llama, "fp8", out, validation=WEIGHTS).report.verdict == "pass"
    assert code in caplog.text


@pytest.mark.parametrize("refusal", [(409, "ConditionalRequestConflict"), (404, "NoSuchUpload")])
def test_a_shard_whose_upload_is_lost_is_written_again(
    root, llama, out, tmp_path, in_front, refusal
):
    job = SteppedJob(tmp_path, llama, out, validation=WEIGHTS).run_until("store")
    lost = json.loads(json.loads(job.results["convert"][0]["json"])["ticket"])[0]
    in_front("before-send.s3.CompleteMultipartUpload", lambda r: lost in r.url and refusal)
    job.unit("store")
    outcome = job.finish()
    assert (outcome.verdict, left_in(root, out)) == ("pass", [f.name for f in outcome.output.files])


@pytest.mark.parametrize(
    ("operation", "refusal", "code"),
    [
        ("PutObject", (501, "NotImplemented"), "storage_error"),
        ("UploadPartCopy", (400, "NotImplemented"), "storage_error"),
        ("UploadPart", (507, "XMinioStorageFull"), "no_space"),
    ],
)
def test_a_store_that_cannot_take_the_job_fails_it_at_planning(
    root, llama, out, tmp_path, in_front, operation, refusal, code
):
    in_front(f"before-send.s3.{operation}", lambda request: refusal)
    job = SteppedJob(tmp_path, llama, out, PT)
    with pytest.raises(StorageError, match=operation) as raised:
        job.unit("plan")
    job.unit("abandon")
    assert (raised.value.code, left_in(root, out)) == (code, [])


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_store_that_ignores_conditions_is_named_and_still_overwrites_nothing(
    llama, out, tmp_path, in_front, caplog, name
):
    in_front("before-sign.s3", lambda request: request.headers.__delitem__("If-None-Match"))
    job = SteppedJob(tmp_path, llama, out, validation=WEIGHTS).run_until("store")
    assert "ignores If-None-Match" in caplog.text
    open_folder(out).put(name, b"mine")
    with pytest.raises(StorageError, match="someone else"):
        job.finish()
    assert open_folder(out).file(name).read_all() == b"mine"


def test_a_job_knows_its_objects_without_their_metadata_too(root, llama, out, tmp_path, in_front):
    in_front("before-sign.s3", lambda r: r.headers.__delitem__("x-amz-meta-weighbridge-writer"))
    job = SteppedJob(tmp_path, llama, out, validation=WEIGHTS).run_until("publish")
    open_folder(out).put("config.json", b"mine")
    with pytest.raises(StorageError, match="someone else"):
        job.finish()
    job.unit("abandon")
    assert left_in(root, out) == ["config.json"]


@pytest.mark.parametrize("source", ["web identity", "container"])
def test_a_source_of_credentials_that_fails_is_asked_again(
    minio, out, tmp_path, monkeypatch, clock, source
):
    keys = {
        "AccessKeyId": minio["AWS_ACCESS_KEY_ID"],
        "SecretAccessKey": minio["AWS_SECRET_ACCESS_KEY"],
        "Expiration": "2999-01-01T00:00:00Z",
    }

    class Source(servers.QuietHandler):
        def do_GET(self):
            self.answer(500 if clock.now < 4 else 200, json.dumps(keys | {"Token": ""}).encode())

        def do_POST(self):
            self.body()
            if clock.now < 4:
                return self.answer(400, b"<R><Error><Code>Throttling</Code></Error></R>")
            found = "".join(f"<{k}>{v}</{k}>" for k, v in (keys | {"SessionToken": ""}).items())
            result = "AssumeRoleWithWebIdentityResult"
            return self.answer(
                200, f"<R><{result}><Credentials>{found}</Credentials></{result}></R>".encode()
            )

    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with servers.http_server(Source) as url:
        if source == "container":
            monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", url)
        else:
            (tmp_path / "token").write_text("token")
            monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
            monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/any")
            monkeypatch.setenv("AWS_ENDPOINT_URL_STS", url)
        assert open_folder(out).create("a", b"")
    assert clock.now >= 4


def test_credentials_that_go_missing_after_planning_are_waited_for(
    llama, out, tmp_path, monkeypatch
):
    job = SteppedJob(tmp_path, llama, out, validation=WEIGHTS).run_until("convert")
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(TransientError, match="no credentials"):
            job.finish()
    assert job.finish().status == "succeeded"
