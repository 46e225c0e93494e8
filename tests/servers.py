"""Real servers on loopback, for the tests and the demos. Each stops when its block ends."""

import base64
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import httpx
import redis
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "models"
TOOLS = Path(__file__).resolve().parents[1] / ".tools" / "bin"
GRPC_PORT_OFFSET = 10_000


def wait_until(condition, what, seconds=60):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return value


def find_program(name):
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", ""), str(TOOLS)]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    raise FileNotFoundError(f"{name} is neither on PATH nor in {TOOLS}; run `make test-servers`")


def free_ports(count):
    """Below the ephemeral range, as are the gRPC ports that SeaweedFS derives from them."""
    ports = []
    for port in random.SystemRandom().sample(range(12_000, 22_000), 1000):
        with suppress(OSError), socket.socket() as http, socket.socket() as grpc:
            http.bind(("127.0.0.1", port))
            grpc.bind(("127.0.0.1", port + GRPC_PORT_OFFSET))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError("found no free port")


@contextmanager
def running(command, log, is_ready, *, environment=None, folder=None, grace_seconds=20):
    with log.open("ab") as output:
        process = subprocess.Popen(
            [find_program(command[0]), *map(str, command[1:])],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | (environment or {}),
            cwd=folder,
        )

    def started():
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} ended at its start:\n{log.read_text()[-4000:]}")
        return is_ready()

    try:
        wait_until(started, f"{command[0]} to start; see {log}")
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_seconds)
        process.kill()
        process.wait()


class Restartable:
    """Holds what `start()` yields, until `stack` closes."""

    def __init__(self, stack, start):
        self._start = start
        self._stack = stack.enter_context(ExitStack())
        self.restart()

    def restart(self):
        self._stack.close()
        self.handle = self._stack.enter_context(self._start())


@contextmanager
def redis_server(folder, port=None, *options):
    """Yields its URL."""
    port = port or free_ports(1)[0]
    url = f"redis://127.0.0.1:{port}/0"

    def answers():
        with suppress(redis.RedisError), redis.Redis.from_url(url) as client:
            return client.ping()

    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", folder]
    command += ["--save", "", "--appendonly", "yes", "--appendfsync", "always", *options]
    with running(command, folder / "redis.log", answers, grace_seconds=0):
        yield url


def s3_client(environment, attempts=1):
    return boto3.client(
        "s3",
        endpoint_url=environment["AWS_ENDPOINT_URL"],
        aws_access_key_id=environment["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=environment["AWS_SECRET_ACCESS_KEY"],
        region_name=environment["AWS_DEFAULT_REGION"],
        config=Config(
            signature_version="s3v4",
            s3={"addressing_style": "path"},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            retries={"total_max_attempts": attempts},
        ),
    )


def _aws_variables(port, region):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "local-key",
        "AWS_SECRET_ACCESS_KEY": "local-secret",
        "AWS_DEFAULT_REGION": region,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def s3_server(folder):
    """Starts SeaweedFS with the bucket `BUCKET`, and yields the variables that lead to it.

    SeaweedFS 4.18 holds further writes back until it has been up for 15 s.
    """
    master, master_grpc, volume, filer, port = free_ports(5)
    environment = _aws_variables(port, "us-east-1")
    client = s3_client(environment)

    def stores_objects():
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket=BUCKET)
        with suppress(BotoCoreError, ClientError):
            client.head_bucket(Bucket=BUCKET)
            # Large enough to need a volume server, which joins last.
            client.put_object(Bucket=BUCKET, Key="probe", Body=bytes(1 << 16))
            return client.delete_object(Bucket=BUCKET, Key="probe")

    options = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.port": master,
        # At its default, 4.12 to 4.20 reconnect at their start, and may then spin on every core.
        "master.port.grpc": master_grpc,
        "master.volumeSizeLimitMB": 256,
        "volume.port": volume,
        "volume.max": 64,
        "volume.minFreeSpace": "100MiB",
        "volume.preStopSeconds": 0,
        "filer.port": filer,
        "s3": "true",
        "s3.port": port,
        "s3.port.iceberg": 0,
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    log = folder / "weed.log"
    with running(command, log, stores_objects, environment=environment, grace_seconds=0):
        yield environment


@contextmanager
def minio_server(folder):
    """Starts MinIO, with the bucket `BUCKET` and the KMS key `local`, and yields its variables."""
    (port,) = free_ports(1)
    environment = _aws_variables(port, "eu-west-1")
    settings = {
        "MINIO_ROOT_USER": environment["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": environment["AWS_SECRET_ACCESS_KEY"],
        "MINIO_SITE_REGION": environment["AWS_DEFAULT_REGION"],
        "MINIO_KMS_SECRET_KEY": f"local:{base64.b64encode(os.urandom(32)).decode()}",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_UPDATE": "off",
    }
    client = s3_client(environment)

    def has_bucket():
        with suppress(BotoCoreError, ClientError):
            return client.create_bucket(Bucket=BUCKET)

    command = ["minio", "server", folder / "data", "--address", f"127.0.0.1:{port}"]
    command += ["--certs-dir", folder / "certs"]
    with running(command, folder / "minio.log", has_bucket, environment=settings, grace_seconds=0):
        yield environment


@contextmanager
def service(folder, environment=None, port=None, program="weighbridge"):
    """Runs `weighbridge serve` in `folder`, and yields the process and a client of it."""
    port = port or free_ports(1)[0]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180, trust_env=False) as api:

        def answers():
            with suppress(httpx.TransportError):
                return api.get("/healthz").is_success

        command, log = [program, "serve", "--port", port], folder / "serve.log"
        with running(command, log, answers, environment=environment, folder=folder) as process:
            yield process, api


def worker(folder, environment, *options, program="weighbridge"):
    """Runs `weighbridge worker`, and yields the process."""
    log = folder / f"worker-{uuid.uuid4().hex[:8]}.log"
    command = [program, "worker", *options]
    return running(command, log, lambda: "ready for" in log.read_text(), environment=environment)


class QuietHandler(BaseHTTPRequestHandler):
    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def answer(self, status, content=b"", headers=()):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def http_server(handler):
    """Yields its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
