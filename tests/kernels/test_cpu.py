import math
import os
import platform
import subprocess
from pathlib import Path

import pytest

from weighbridge_kernels import cgroups as limits
from weighbridge_kernels import cpu

SOURCES = Path(__file__).resolve().parents[2] / "kernels" / "csrc"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """An empty cgroup tree, on a machine with 16 cores."""
    monkeypatch.delenv("WEIGHBRIDGE_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    return tmp_path


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def version_1(quota):
    return {
        "membership": "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n",
        "cpu/cpu.cfs_quota_us": f"{quota}\n",
        "cpu/cpu.cfs_period_us": "100000\n",
    }


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"membership": "0::/\n", "cpu.max": "max 100000\n"}, 16),
        ({"membership": "0::/\n", "cpu.max": "250000 100000\n"}, 3),
        ({"membership": "0::/\n", "cpu.max": "10000 100000\n"}, 1),
        ({"membership": "0::/\n", "cpu.max": "6400000 100000\n"}, 16),
        ({"membership": "0::/a/b\n", "a/cpu.max": "200 100\n", "a/b/cpu.max": "800 100\n"}, 2),
        (version_1(400000), 4),
        (version_1(-1), 16),
    ],
)
def test_thread_count_follows_the_container_limit(cgroups, files, threads):
    write_files(cgroups, files)
    assert cpu.thread_count() == threads


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, math.inf),
        ({"membership": "0::/\n", "memory.max": "max\n"}, math.inf),
        ({"membership": "0::/\n", "memory.max": "800\n"}, 800),
        ({"membership": "0::/a/b\n", "a/memory.max": "300\n", "a/b/memory.max": "max\n"}, 300),
        ({"membership": "4:memory:/job\n", "memory/job/memory.limit_in_bytes": "500\n"}, 500),
        ({"membership": "4:memory:/docker/a\n", "memory/memory.limit_in_bytes": "700\n"}, 700),
    ],
)
def test_a_memory_limit_is_found_in_any_group_of_the_process(cgroups, files, limit):
    write_files(cgroups, files)
    assert limits.memory_limit() == limit


def test_the_setting_overrides_the_thread_count(cgroups, monkeypatch):
    monkeypatch.setenv("WEIGHBRIDGE_THREADS", "40")
    assert cpu.thread_count() == 40


@pytest.mark.parametrize("setting", ["0", "-1", "many"])
def test_a_wrong_thread_setting_is_named(setting, monkeypatch):
    monkeypatch.setenv("WEIGHBRIDGE_THREADS", setting)
    with pytest.raises(ValueError, match="WEIGHBRIDGE_THREADS"):
        cpu.thread_count()


def test_the_fastest_instruction_set_is_the_default():
    assert cpu.instruction_set() == cpu.instruction_sets()[-1]


def test_an_instruction_set_can_be_chosen(instruction_set):
    assert cpu.instruction_set() == instruction_set


def test_an_instruction_set_of_another_cpu_is_refused():
    foreign = "avx2" if "neon" in cpu.instruction_sets() else "neon"
    with pytest.raises(ValueError, match=f"baseline.*not '{foreign}'"):
        cpu.use_instruction_set(foreign)


@pytest.mark.parametrize("family", sorted(body.parent.name for body in SOURCES.glob("*/body.cpp")))
def test_a_body_shares_no_code_between_instruction_sets(family, tmp_path):
    """The linker keeps one copy of a weak symbol. Without optimisation, inlining hides none."""
    is_x86 = platform.machine() == "x86_64"
    target = ["-DWEIGHBRIDGE_AVX2", "-march=x86-64-v3"] if is_x86 else ["-DWEIGHBRIDGE_NEON"]
    body, compiled = SOURCES / family / "body.cpp", tmp_path / "body.o"
    options = ["-std=c++20", "-O0", "-fno-exceptions", f"-I{SOURCES}", *target]
    subprocess.run(["c++", *options, "-c", body, "-o", compiled], check=True)
    listing = subprocess.check_output(["nm", "-C", "-g", "--defined-only", compiled], text=True)
    symbols = [line.split(maxsplit=2)[1:] for line in listing.splitlines()]
    assert [(kind, "compiled_table<" in name) for kind, name in symbols] == [("T", True)], listing
