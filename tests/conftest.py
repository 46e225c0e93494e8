import os
import re
import shutil
import uuid

import pytest

from tests import servers
from tests.models import write_llama

collect_ignore = ["gpu"]  # It needs a process of its own, which test_gpu.py starts.

SERVICE_SETTING = re.compile(
    r"WEIGHBRIDGE_(URL|TOKEN|STORE|ALLOW|MAX_JOBS|CACHE_SIZE|PROXY_DOWNLOADS|S3_\w+|LOG_FORMAT|\w+_(URL|TOKENS|SECRETS|DAYS|SECONDS))"
)

LONG_FILES = {
    "tests/faults/test_faults.py",
    "tests/kernels/test_gpu_compilation.py",
    "tests/service/dashboard/test_dashboard.py",
    "tests/service/test_cluster.py",
    "tests/test_gpu.py",
}


def pytest_collection_modifyitems(items):
    """A long file that started last would leave the other test processes idle."""
    items.sort(key=lambda item: item.nodeid.partition("::")[0] not in LONG_FILES)


@pytest.fixture(scope="session", autouse=True)
def no_outside_settings():
    """A developer's own cluster and cloud account must stay out of the tests' reach."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or SERVICE_SETTING.fullmatch(name):
                patch.delenv(name)
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with servers.redis_server(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A boto3 client of a local SeaweedFS, which the `AWS_*` variables then name."""
    folder = tmp_path_factory.mktemp("seaweedfs")
    with servers.s3_server(folder) as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield servers.s3_client(environment)
    shutil.rmtree(folder)


@pytest.fixture
def s3_prefix(s3):
    return f"s3://{servers.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def llama(tmp_path):
    return write_llama(tmp_path / "llama", shards=2)


@pytest.fixture(params=["local", "s3"])
def location(request, tmp_path):
    """A folder that does not exist yet, on each storage that can be written."""
    return (
        str(tmp_path / "out") if request.param == "local" else request.getfixturevalue("s3_prefix")
    )
