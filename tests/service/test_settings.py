"""The environment variables, as each command reads them."""

import traceback
from pathlib import Path

import pytest

from weighbridge.contract.errors import RequestError
from weighbridge_service.settings import JobSettings, LogSettings, ServiceSettings, WorkerSettings

SECRET = "whsec_" + "a" * 44


@pytest.fixture
def read(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def read(kind=ServiceSettings, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"WEIGHBRIDGE_{name}", value)
        flags = {"data_folder": Path("data")} if issubclass(kind, JobSettings) else {}
        return kind.read(**flags)

    return read


def test_values_are_parsed_and_paths_made_absolute(read, tmp_path):
    settings = read(
        STORE="store",
        ALLOW=" models, s3://bucket,,https://hooks.example/a",
        API_TOKENS="hunter2, [1]",
        WEBHOOK_SECRETS=SECRET,
        PUBLIC_URL="https://ml.example/team/",
        MAX_JOBS="2.5",
        PROXY_DOWNLOADS="yes",
        REDIS_URL="redis://:hunter3@127.0.0.1",
    )
    assert settings.result_store == str(tmp_path / "store")
    assert settings.allow == (str(tmp_path / "models"), "s3://bucket")
    assert settings.webhook_allow == ("https://hooks.example/a",)
    assert (settings.tokens, len(settings.webhook_keys[0])) == (("hunter2", "[1]"), 33)
    assert (settings.path_prefix, settings.max_jobs) == ("/team", 3)
    assert settings.proxies_downloads and settings.ledger_folder is None
    assert "hunter" not in repr(settings) and "webhook_keys" not in repr(settings)


@pytest.mark.parametrize("kind", [ServiceSettings, WorkerSettings, LogSettings])
def test_an_empty_variable_counts_as_unset(read, monkeypatch, kind):
    unset = read(kind)
    for field in kind.model_fields.values():
        if field.alias not in (None, "WEIGHBRIDGE_ALLOW"):
            monkeypatch.setenv(field.alias, "")
    assert read(kind).model_dump() == unset.model_dump()


def test_an_empty_allow_list_allows_nothing(read, tmp_path):
    assert read().allow == ("hf://", str(tmp_path))
    assert read(REDIS_URL="redis://127.0.0.1", STORE="store").allow == ("hf://",)
    assert read(ALLOW="").allow == ()


@pytest.mark.parametrize(
    ("kind", "name", "value", "cure"),
    [
        (ServiceSettings, "STORE", "hf://hunter2", "a folder or s3://"),
        (ServiceSettings, "ALLOW", ".,ftp://hunter2", "entry 2 is not a folder"),
        (ServiceSettings, "ALLOW", "https://hunter2.example", "set WEIGHBRIDGE_WEBHOOK_SECRETS"),
        (ServiceSettings, "API_READ_TOKENS", "hunter2 hunter3", "without spaces"),
        (ServiceSettings, "WEBHOOK_SECRETS", "whsec_hunter22", "openssl rand"),
        (ServiceSettings, "S3_PUBLIC_URL", "https://me:hunter2@host", "https://host"),
        (ServiceSettings, "PROXY_DOWNLOADS", "hunter2", "true or false"),
        (ServiceSettings, "MAX_JOBS", "inf", "below 1e9"),
        (JobSettings, "STALL_SECONDS", "nan", "above 0"),
        (WorkerSettings, "DRAIN_SECONDS", "-1", "above 0"),
        (LogSettings, "LOG_FORMAT", "hunter2", "json or text"),
    ],
)
def test_a_wrong_value_is_told_the_cure_and_never_quoted(read, kind, name, value, cure):
    with pytest.raises(RequestError, match=f"^WEIGHBRIDGE_{name}.*{cure}") as raised:
        read(kind, **{name: value})
    assert raised.value.code == "invalid_setting"
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


def test_cluster_mode_needs_a_store(read):
    with pytest.raises(RequestError, match="cluster mode needs WEIGHBRIDGE_STORE"):
        read(REDIS_URL="redis://127.0.0.1")


def test_a_local_job_ignores_the_variables_of_a_service(read, tmp_path):
    settings = read(JobSettings, MAX_JOBS="many", REDIS_URL="redis://127.0.0.1")
    assert settings.result_store == str(tmp_path / "data")
