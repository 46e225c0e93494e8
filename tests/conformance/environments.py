"""Installs each runtime apart from our packages, and calls its judge in a process of its own."""

from functools import cache
from pathlib import Path

from tests.makers.packages import call, install


@cache
def packages_of(runtime):
    """The pins are all that a runtime's loaders import, beyond what our own environment has."""
    return install(runtime, *Path(__file__).with_name(f"{runtime}.txt").read_text().split())


def ask(judge, function, *arguments):
    """A judge is a module here, named `in_` and then for its runtime."""
    runtime = judge.partition("_")[0]
    packages = None if runtime == "stock" else packages_of(runtime)
    return call(packages, f"tests.conformance.in_{judge}.{function}", *arguments)


def judge(runtime, output, size=1, rank=0):
    if runtime in ("transformers", "diffusers"):
        return ask("stock", "judge", output)
    return ask(runtime, "judge", output, size, rank)
