"""Says what the figures were measured on."""

import platform
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.peers import LLM_COMPRESSOR_VERSION
from weighbridge_kernels import cpu

_PACKAGES = ("weighbridge", "numpy", "torch", "transformers", "gguf", "boto3")


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def describe_machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return (
        f"{cpu.thread_count()} cores of {processor_name()} ({cpu.instruction_set()}), "
        f"{memory:.0f} GiB, {platform.system()} {platform.release().partition('-')[0]}.\n"
        f"Python {platform.python_version()}, {packages}, llm-compressor {LLM_COMPRESSOR_VERSION}."
    )
