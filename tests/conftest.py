import os
import re
import shutil
import uuid
from collections import Counter

import pytest

from tests import quick, servers
from tests.models import write_llama
from tests.shared import NO_FIXTURES

collect_ignore = ["gpu"]  # It needs a process of its own, which test_gpu.py starts.

SERVICE_SETTING = re.compile(
    r"WEIGHBRIDGE_(URL|TOKEN|STORE|ALLOW|MAX_JOBS|CACHE_SIZE|PROXY_DOWNLOADS|S3_\w+|LOG_FORMAT|\w+_(URL|TOKENS|SECRETS|DAYS|SECONDS))"
)

LONG_FILES = {
    "tests/conformance/test_conformance.py",
    "tests/docs/test_guides.py",
    "tests/faults/test_faults.py",
    "tests/rounding/test_rounding_jobs.py",
    "tests/service/test_cluster.py",
    "tests/test_gpu.py",
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only short tests that need no server")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.is_file():
        return not quick.has_file(collection_path) or None
    return None


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", ())
    files = Counter(each.fspath for each in skipped if NO_FIXTURES in each.longrepr[2])
    if files:
        terminalreporter.section("skipped for want of fixtures", yellow=True)
        terminalreporter.line(f"These tests read other tools' files, and {NO_FIXTURES}:")
        for file, count in sorted(files.items()):
            terminalreporter.line(f"{count:5} in {file}")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[*filter(quick.needs_a_server, items)])
        items[:] = [item for item in items if not quick.needs_a_server(item)]
    # A long file that started last would leave the other test processes idle.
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
