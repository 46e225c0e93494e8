"""Fetches the programs that are not on PATH: servers from conda-forge into .tools, and Chromium."""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import rattler

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
# Each program has the name of its package.
_OF_CLUSTER = {"redis-server": "redis-server", "weed": "seaweedfs"}
_OF_TESTS = {
    "curl": "curl",
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "jq": "jq",
    "kube-apiserver": "kubernetes-server",
    "kubectl": "kubernetes-client",
    "minio": "minio-server",
    "openssl": "openssl",
}


def install(packages: list[str], folder: Path) -> None:
    machine = rattler.VirtualPackage.detect()
    records = asyncio.run(rattler.solve(["conda-forge"], packages, virtual_packages=machine))
    asyncio.run(rattler.install(records, folder, show_progress=sys.stderr.isatty()))


def install_servers(wanted: dict[str, str]) -> None:
    fetched = {name for name in _OF_CLUSTER | _OF_TESTS if (TOOLS / "bin" / name).exists()}
    missing = {name for name in wanted.keys() - fetched if not shutil.which(name)}
    if not missing:
        return
    print(f"Installing {', '.join(sorted(missing))} from conda-forge into {TOOLS}", flush=True)
    # Installing removes whatever is not asked for again.
    install([(_OF_CLUSTER | _OF_TESTS)[name] for name in sorted(missing | fetched)], TOOLS)


def install_browser() -> None:
    if any(map(shutil.which, BROWSERS)):
        return
    if os.geteuid() == 0 and shutil.which("apt-get"):  # It brings the libraries too.
        print("Installing chromium with apt", flush=True)
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(
            ["apt-get", "install", "-qq", "--no-install-recommends", "chromium"],
            check=True,
            env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
            stdout=subprocess.DEVNULL,
        )
    else:
        command = ["playwright", "install", "--only-shell", "chromium"]
        subprocess.run([sys.executable, "-m", *command], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--for-tests", action="store_true", help="also what only the tests need")
    for_tests = parser.parse_args().for_tests
    install_servers(_OF_CLUSTER | (_OF_TESTS if for_tests else {}))
    if for_tests:
        install_browser()


if __name__ == "__main__":
    main()
