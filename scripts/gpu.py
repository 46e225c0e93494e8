"""Runs the GPU tests and the GPU benchmark on a machine that has no network.

That machine needs torch, Triton, NumPy, pip, CMake and a C++ compiler. `bundle`, run beforehand
where there is an index, puts everything else in .wheels/, which must travel with the checkout.
`run` installs under build/gpu/ and changes nothing else.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".wheels"
BUILD = ROOT / "build" / "gpu"
PACKAGES, PROJECT = BUILD / "packages", BUILD / "project"

# What the build, the tests and a job on local files import. The service's packages are not needed.
_NEEDED = (
    *("nanobind", "scikit-build-core", "pytest", "pytest-timeout"),
    *("gguf", "ml_dtypes", "psutil", "pydantic", "transformers", "xxhash"),
)


def bundle(python_version: str) -> None:
    shutil.rmtree(WHEELS, ignore_errors=True)
    pins = "--constraint", ROOT / "constraints.txt"
    kind = "--only-binary=:all:", "--python-version", python_version
    _python("-m", "pip", "download", "--quiet", "--dest", WHEELS, *pins, *kind, *_NEEDED)
    for wheel in WHEELS.glob("numpy-*.whl"):  # The machine's own is the one that fits its torch.
        wheel.unlink()
    size = sum(wheel.stat().st_size for wheel in WHEELS.iterdir())
    print(f"{WHEELS}: {size / 2**20:.0f} MiB, for Python {python_version}")


def install() -> None:
    if not (wheels := sorted(WHEELS.glob("*.whl"))):
        sys.exit(f"{WHEELS} holds no wheels; run `python scripts/gpu.py bundle` with a network")
    pip = "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target"
    # Installing them again would renew nanobind's headers, and so compile everything again.
    stamp, contents = BUILD / "wheels.txt", "\n".join([sys.version, *map(str, wheels)])
    if not stamp.exists() or stamp.read_text() != contents:
        shutil.rmtree(BUILD, ignore_errors=True)
        _python(*pip, PACKAGES, *wheels)
        stamp.write_text(contents)
    shutil.rmtree(PROJECT, ignore_errors=True)
    _python(*pip, PROJECT, "--no-build-isolation", f"-Cbuild-dir={BUILD / 'native'}", ROOT)
    # Python finds the checkout's own `weighbridge` first, so this copy would only mislead.
    shutil.rmtree(PROJECT / "weighbridge")


def run(only: str | None, rehearse: bool) -> None:
    if not rehearse:
        no_gpu = "torch finds no GPU; pass --rehearse to run in Triton's interpreter"
        _python(
            "-c", f"import sys, torch; sys.exit(0 if torch.cuda.is_available() else {no_gpu!r})"
        )
    install()
    if only != "benchmark":
        _python("-m", "pytest", "-q", "--confcutdir", "tests/gpu", "tests/gpu")
    if only != "tests":
        _python("-m", "benchmarks.gpu", *["--rehearse"] * rehearse)


def _python(*arguments: str | Path) -> None:
    paths = str(PROJECT), str(PACKAGES), os.environ.get("PYTHONPATH")
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_timeout",
        "HF_HUB_OFFLINE": "1",
    }
    ran = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | settings)
    if ran.returncode:
        sys.exit(ran.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    steps.add_parser("bundle").add_argument(
        "--python-version",
        default=f"{sys.version_info.major}.{sys.version_info.minor}",
        help="that of the GPU's machine",
    )
    running = steps.add_parser("run")
    running.add_argument("--only", choices=["tests", "benchmark"])
    running.add_argument("--rehearse", action="store_true", help="needs no GPU; prints no figure")
    options = parser.parse_args()
    if options.step == "bundle":
        bundle(options.python_version)
    else:
        run(options.only, options.rehearse)


if __name__ == "__main__":
    main()
